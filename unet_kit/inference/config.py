"""The configuration of a run: everything besides the data and the code that determines it."""

from collections.abc import Collection
from dataclasses import asdict, dataclass

from unet_kit.utils.errors import UserError

MAX_EPOCHS = 10**6
MAX_FOLDS = 10**4
LIMITS = {"width": 256, "epochs": MAX_EPOCHS, "batch_size": 4096, "lr": 1e38, "minutes": 10**6}


def format_flag(field_name: str) -> str:
    return "--" + field_name.replace("_", "-")


@dataclass(frozen=True)
class TrainConfig:
    """Each field comes from the train.py flag of the same name."""

    model: str
    target: str
    fold: int | None
    folds: int
    split: str
    seed: int
    recipe: str
    width: int
    epochs: int
    batch_size: int
    lr: float
    minutes: float | None = None
    repeat: int = 1
    init: str | None = None  # a digest of the initial weights, which is independent of their path
    keep: float | None = None

    def __post_init__(self) -> None:
        for name, limit in LIMITS.items():
            value = getattr(self, name)
            if value is not None and not 0 < value <= limit:
                raise UserError(f"{format_flag(name)} {value} is outside the range (0, {limit}].")
        if self.keep is not None and not (self.init and 0 <= self.keep < 1):
            raise UserError(f"--keep {self.keep} needs --init, and must be in the range [0, 1).")
        if self.fold is not None and not (2 <= self.folds <= MAX_FOLDS and self.fold < self.folds):
            hint = f"Use 2 to {MAX_FOLDS} folds, numbered from 0."
            raise UserError(f"--fold {self.fold} of --folds {self.folds} is invalid. {hint}")

    @property
    def run_seed(self) -> int:
        """The seed of the initialisation and the batches. Repeats differ only in this."""
        return self.seed if self.repeat == 1 else hash((self.seed, self.repeat))

    @property
    def run_name(self) -> str:
        """The name of the run directory."""
        suffix = "" if self.repeat == 1 else f"-{self.repeat}"
        return f"fold{self.fold}{suffix}".lower()

    def list_differences(self, other: TrainConfig, ignored: Collection[str] = ()) -> list[str]:
        return [
            f"{format_flag(name)} {value} versus {getattr(other, name)}"
            for name, value in asdict(self).items()
            if value != getattr(other, name) and name not in ignored
        ]
