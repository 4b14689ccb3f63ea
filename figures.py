"""Plot a study: box plots (Figure 2), learning curves, and each variant's example patients.

    python figures.py                       # into runs/figures/, as PNG and PDF
    python figures.py --protocol paper      # box plots under the paper's protocol

The paper's Figure 3 is each run's prediction.png.
"""

from pathlib import Path

from unet_kit.evaluation.scores import PROTOCOL_HELP, PROTOCOLS
from unet_kit.utils import cli
from unet_kit.utils.errors import require_extra
lazy import data
lazy from unet_kit.evaluation.variants import load_all_variants, select_scored
lazy from unet_kit.utils import devices
lazy from unet_kit.visualization import examples, plots


def main() -> None:
    parser = cli.Parser(__doc__)
    add = parser.add_group("scores")
    add("--protocol", choices=PROTOCOLS, default="volumes", help=PROTOCOL_HELP)
    add("--runs", type=Path, default=Path("runs"), help="contains the runs, and gets the figures")
    add = parser.add_group("example patients, which are drawn under --protocol volumes")
    add("--data", type=Path, help=cli.DATA_HELP)
    add("--device", help=cli.DEVICE_HELP)
    args = parser.parse_args()
    require_extra("plots", "matplotlib")

    def save_figure(figure: object, name: str) -> None:
        print(*plots.save_figure(figure, args.runs / "figures" / name), sep="\n")

    variants = select_scored(load_all_variants(args.runs, args.protocol))
    save_figure(plots.plot_boxes(variants, args.protocol), f"boxes-{args.protocol}")

    trained = {name: variant for name, variant in variants.items() if variant.runs}
    if trained:
        save_figure(plots.plot_curves(trained), "curves")
    if trained and args.protocol == "volumes":
        cohort = data.find_patients(args.data)
        device = devices.select_devices(args.device)[0]
        devices.configure_process(device)
        with devices.configure_inference(device, 3 * len(trained)) as worker_count:
            images = examples.draw_examples(trained, cohort, device, worker_count)
        for name, image in images.items():
            save_figure(image, f"patients-{name}")


if __name__ == "__main__":
    cli.run_command(main)
