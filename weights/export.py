"""Write the included weights from a finished run.

    python weights/export.py runs/inception-regions/foldnone/checkpoint.pt --data slices

The result is a weights.pt with float16 convolutions, which halves its size. It keeps the patients'
names, so use it for public data only. It gets the current code's signature, so run it with the
code that trained the run.
"""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

import data
import train
from unet_kit.inference.checkpoint import INCLUDED_PATH
from unet_kit.inference.sharing import export_weights
from unet_kit.inference.signature import CheckpointLoader
from unet_kit.training.signature import compute_signature
from unet_kit.utils import cli
from unet_kit.utils.errors import UserError


def main() -> None:
    parser = cli.Parser(__doc__)
    add = parser.add_group("files")
    add("checkpoint", type=Path, help="of a finished run")
    add("--data", type=Path, required=True, help="the slices that it was trained on")
    add("--out", type=Path, default=INCLUDED_PATH, help="the file to write")
    args = parser.parse_args()

    checkpoint = CheckpointLoader().load(args.checkpoint)
    config = checkpoint.settings
    recipe = train.RECIPES[config.recipe]
    slices = data.load(data.find_patients(args.data))
    if checkpoint.list_data_differences(slices.checksums):
        raise UserError(f"{args.checkpoint} was not trained on {args.data}. Correct --data.")
    checkpoint.set_identities(slices.identities)  # an older format lacks some hashes
    checkpoint.signature = compute_signature(config, recipe, train.build_optimizer)
    for name, tensor in checkpoint.weights.items():
        if tensor.ndim == 4:
            checkpoint.weights[name] = tensor.half()
    export_weights(checkpoint, keep_names=True).save(args.out)


if __name__ == "__main__":
    cli.run_command(main)
