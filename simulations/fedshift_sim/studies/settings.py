"""What a study's file may say. A key that is also a flag of `fedshift compare` has its name."""

from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field

from fedshift.settings import Augment, Settings

Positive = Annotated[float, Field(gt=0, le=1e6)]
Weight = Annotated[float, Field(ge=0, le=1e6)]
Share = Annotated[float, Field(gt=0, lt=1)]
Count = Annotated[int, Field(ge=1, le=100_000)]


class StudySettings(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    study: str
    dataset: str = Settings().dataset
    data_dir: str = Settings().data_dir
    validation: bool = False  # for tuning: targets come from training rows set aside
    train_rows: Count = 2000
    validation_rows: Count = 2000
    test_rows: Count = 10_000
    fewest_rows: Count = 40  # of each class, among the training and among the validation rows

    model: str = "mlp"
    augment: Augment = "none"
    predictor_steps: Count = 400
    batch_size: int = Field(128, ge=2, le=4096)
    lr: Positive = 1e-3

    seed: int = Field(0, ge=0, lt=2**62)
    seeds: int = Field(1, ge=1, le=1000)
    device: Literal["auto", "cpu", "cuda"] = "auto"
    threads: int = Field(1, ge=1, le=1024)

    @property
    def drawn_seeds(self) -> range:
        return range(self.seed, self.seed + self.seeds)


class OlsaStudySettings(StudySettings):
    alphas: list[Positive] = [0.1, 0.5, 1, 5]
    rhos: list[Share] = [0.3, 0.5, 0.7, 0.9]
    gammas: list[Positive] = Field([0.8, 0.9, 1, 2], min_length=1)
    lambdas: list[Weight] = Field([0, 0.1, 1, 10], min_length=1)
    olsa_steps: Count = 100
    olsa_lr: Positive = 3e-4
    olsa_beta: Weight = 0.1


class RatioStudySettings(StudySettings):
    """Each of three sweeps varies one of `test_alpha`, `test_rows` and `zeta`."""

    skew: Share = 0.9
    trials: Count = 20
    test_alpha: Positive = 1
    zeta: Weight = Settings().zeta
    test_alphas: list[Positive] = Field([0.1, 0.3, 1, 3, 10], min_length=1)
    test_sizes: list[Count] = Field([100, 300, 1000, 3000, 10_000], min_length=1)
    zetas: list[Weight] = Field([0, 0.1, 0.2, 0.5, 1], min_length=1)
