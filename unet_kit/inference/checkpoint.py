"""Checkpoints: a network's weights, its training data's identities, and the state to resume."""

import math
import pickle
import zipfile
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

import data
import unet_inception
from loss import CLASSES
from unet_kit.dataset.subjects import Identity, find_changed_patients
from unet_kit.inference.config import TrainConfig
from unet_kit.utils.errors import UserError, wrap_file_errors
from unet_kit.utils.files import atomic_write, compute_digest, path_exists

type Signature = dict[str, list[Tensor]]  # see signature.py

FORMAT_VERSION = 3
INCLUDED_PATH = Path(data.__file__).parent / "weights" / "inception.pt"


class EpochRecord(NamedTuple):
    """A row of log.csv."""

    epoch: int
    loss: float
    lr: float  # in the epoch's last step
    slices_per_s: float
    seconds: float  # of training, since the run started
    held_out_wt: float | None = None
    held_out_tc: float | None = None
    held_out_et: float | None = None
    held_out_loss: float | None = None


@dataclass
class Checkpoint:
    """The field names are the stored keys, which docs/formats.md describes."""

    settings: TrainConfig
    view: str  # a key of pipelines.PIPELINES
    source: str  # "real" or "synthetic"
    checksums: dict[str, int]  # of every patient in the dataset, by name
    fingerprints: dict[str, str]
    tumour_patients: list[str]  # the patients with tumour slices to score
    fold_patients: list[str]  # the patients assigned to this run's fold
    held_out_patients: list[str]  # those of them that the --init weights were not trained on
    train_patients: list[str]
    ancestors: list[Identity]  # the training patients of the --init weights, recursively
    mean: float = math.nan  # preprocessing step 5
    std: float = math.nan
    done: float = 0.0  # the completed fraction of the run
    log: list[EpochRecord] = field(default_factory=list)
    weights: dict[str, Tensor] = field(default_factory=dict)
    optimizer: dict[int, dict[str, Any]] = field(default_factory=dict)
    scaler: dict[str, Any] = field(default_factory=dict)
    signature: Signature = field(default_factory=dict)
    perceptual_hashes: dict[str, str] = field(default_factory=dict)
    subjects: dict[str, str] = field(default_factory=dict)

    def get_identity(self, name: str) -> Identity:
        optional_keys = self.fingerprints, self.perceptual_hashes, self.subjects
        return Identity(name, self.checksums[name], *(keys.get(name, "") for keys in optional_keys))

    def set_identities(self, identities: dict[str, Identity]) -> None:
        self.checksums = {name: scan.checksum for name, scan in identities.items()}
        self.fingerprints = {name: scan.fingerprint for name, scan in identities.items()}
        self.perceptual_hashes = {name: scan.perceptual_hash for name, scan in identities.items()}
        self.subjects = {name: scan.subject for name, scan in identities.items() if scan.subject}

    def get_training_identities(self) -> list[Identity]:
        return [*self.ancestors, *map(self.get_identity, self.train_patients)]

    def hash_weights(self) -> str:
        return compute_digest(*(tensor.numpy().tobytes() for tensor in self.weights.values()))

    def build_model(self, bias_background: bool = False) -> nn.Module:
        """Build the plain network, and load the weights if there are any. Preserves the RNG."""
        config = self.settings
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(hash(config.run_seed))
            classes = CLASSES[config.target]
            model = unet_inception.build_model(config.model, classes, config.width, bias_background)
        if not self.weights:
            return model

        state = model.state_dict()
        weights = self.weights
        if self.signature and state.keys() != weights.keys():
            # The signature assigns weights by position, so if it matches, layers were only renamed.
            weights = dict(zip(state, weights.values(), strict=False))
        for name in state | weights:
            if name not in state or name not in weights or state[name].shape != weights[name].shape:
                reason = f"The layers of {config.model} differ from the checkpoint's, at {name}"
                raise UserError(f"{reason}. Undo the edit, or train under another --name.")
        model.load_state_dict(weights)
        return model

    def list_data_differences(self, checksums: dict[str, int]) -> list[str]:
        names = find_changed_patients(self.checksums, checksums)
        return [f"the data of {len(names)} patient(s), such as {names[0]}"] if names else []

    def save(self, path: Path) -> None:
        """Write only tensors and plain values, which load without executing code."""
        content = vars(self) | {
            "format": FORMAT_VERSION,
            "settings": asdict(self.settings),
            "ancestors": [tuple(identity) for identity in self.ancestors],
            "log": [record._asdict() for record in self.log],
        }
        with atomic_write(path) as file:
            try:
                torch.save(content, file)
            except RuntimeError as error:  # torch wraps the OSError of a full disk
                raise error.__context__ or error from None


def resolve_checkpoint_path(path: str | Path) -> Path:
    return INCLUDED_PATH if str(path) == "included" else Path(path)


def migrate_format_1(content: dict[str, Any]) -> dict[str, Any]:
    is_tuned = content["settings"]["recipe"] == "tuned"
    return content | {
        "view": "cube" if is_tuned else "slices",
        "fingerprints": {},
        "tumour_patients": [] if is_tuned else content["train_patients"],  # a subset is enough
        "fold_patients": content["held_out_patients"],
        "ancestors": [],
    }


def read_content(path: Path, load_weights: bool) -> dict[str, Any]:
    with zipfile.ZipFile(path) as archive:
        if load_weights and archive.testzip():  # torch does not verify the CRCs
            raise ValueError("it is corrupt")
    try:
        return torch.load(path, map_location="cpu", weights_only=True, mmap=not load_weights)
    except pickle.UnpicklingError:
        raise ValueError("it contains objects that could run code") from None


def load_checkpoint(path: Path, load_weights: bool = True) -> Checkpoint:
    """Read any format. Without `load_weights`, tensors are memory-mapped and not verified."""
    if not path_exists(path) or path.is_dir():
        raise UserError(f"{path}: no such file. Pass the path of a run's checkpoint.pt.")
    with wrap_file_errors(path, "Restore it from a backup, or train again."):
        content = read_content(path, load_weights)
        version = content.pop("format")
        if version > FORMAT_VERSION:
            raise UserError(f"{path} has format {version}, from a later release. Upgrade.")
        if version == 1:
            content = migrate_format_1(content)
        for key in ("mean", "std", "weights"):
            if key not in content:
                raise KeyError(key)
        content["settings"] = TrainConfig(**content["settings"])
        content["ancestors"] = [Identity(*identity) for identity in content["ancestors"]]
        content["log"] = [EpochRecord(**record) for record in content["log"]]
        return Checkpoint(**content)
