"""Settings, with their ranges. Flags, config files and keyword arguments all end here."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, model_validator

from distill.core.schema import (
    MAX_REGIONS,
    Count,
    Horizon,
    NonNegative,
    Positive,
    Schema,
    Seed,
    Share,
)

GoalName = Literal["match", "safe", "return"]
Layers = Annotated[list[Annotated[int, Field(ge=1, le=8192)]], Field(max_length=100)]
Population = Annotated[int, Field(ge=2, le=1_000_000)]
Delay = Annotated[int, Field(ge=0, le=10_000)]
EpisodeCount = Annotated[int, Field(ge=1, le=1_000_000)]
# The keyword `margin`: safety must also hold with the applied action scaled by 1 ± this.
GainTolerance = Annotated[float, Field(ge=0, lt=1)]
DEFAULT_GAIN_TOLERANCE = 0.05


class SearchSettings(Schema):
    """The optimiser and its options. Each goal has its own default for what is left as None."""

    optimizer: Literal["es", "nes", "cem", "lstsq"] = "es"
    population: Population | None = None
    iterations: Count | None = None
    sigma: Positive | None = None
    step_size: Positive | None = None
    adam: bool = False
    l2: NonNegative = 0.0
    ranks: bool = False
    top_pairs: Count | None = None

    @model_validator(mode="after")
    def _options_fit_the_optimiser(self) -> "SearchSettings":
        used = [name for name in ("adam", "l2", "ranks", "top_pairs") if getattr(self, name)]
        if used and self.optimizer != "es":
            raise ValueError(f"{used[0]} is an option of the es optimizer, not {self.optimizer}.")
        if self.optimizer == "es" and self.population and self.population % 2:
            raise ValueError("population must be even: es evaluates candidates in pairs.")
        if self.top_pairs and self.population and 2 * self.top_pairs > self.population:
            raise ValueError("top_pairs cannot be more than half the population.")
        return self


class FitSettings(SearchSettings):
    goal: GoalName = "match"
    regions: Annotated[int, Field(ge=1, le=MAX_REGIONS)] = 1
    seed: Seed = 0
    episodes: EpisodeCount | None = None
    eval_episodes: EpisodeCount | None = None
    horizon: Horizon | None = None
    budget: Count | None = None
    margin: GainTolerance = DEFAULT_GAIN_TOLERANCE
    labels: Literal["actor", "critic"] = "actor"
    action_noise: Positive | None = None
    bias: bool = True
    features: Annotated[list[str], Field(min_length=1)] | None = None
    max_features: Count | None = None
    names: list[str] | None = None

    @model_validator(mode="after")
    def _options_fit_the_goal(self) -> "FitSettings":
        if self.optimizer == "lstsq" and self.goal != "match":
            raise ValueError(f"lstsq can only match; goal {self.goal} needs es, nes or cem.")
        if self.action_noise and self.goal != "return":
            raise ValueError("action_noise sets sigma for searches on return; add --goal return.")
        if self.action_noise and self.sigma:
            raise ValueError("action_noise and sigma set the same thing; give one of them.")
        return self


class RunSettings(Schema):
    """Of the fresh episodes that a controller is judged on."""

    episodes: EpisodeCount | None = None
    horizon: Horizon | None = None
    seed: Seed = 0


class KeptSettings(BaseModel):
    """Those of a controller's stored settings that later commands go by."""

    model_config = ConfigDict(frozen=True, defer_build=True)

    goal: GoalName | None = None
    margin: GainTolerance | None = None
    bias: bool | None = None
    features: list[str] | None = None
    max_features: int | None = None
    horizon: int | None = None


class TrainSettings(Schema):
    """The DDPG keys carry the names that VRL and Synthify config files use."""

    algo: Literal["ddpg", "nes"] = "ddpg"
    random_seed: Seed = 0
    actor_structure: Layers | None = None
    max_episode_len: Horizon | None = None
    test_episodes_len: Horizon | None = None
    budget: Count | None = None
    # DDPG
    critic_structure: Layers = Field(default_factory=lambda: [64, 64])
    actor_lr: Positive = 5e-4
    critic_lr: Positive = 2e-3
    buffer_size: Annotated[int, Field(ge=1, le=100_000_000)] = 500_000
    gamma: Share = 0.98
    tau: Annotated[float, Field(gt=0, le=1)] = 0.02
    max_episodes: Annotated[int, Field(ge=0)] = 1280  # 0 stands in files that only load a model
    minibatch_size: Annotated[int, Field(ge=1, le=1_000_000)] = 256
    updates_per_episode: Count = 8
    exploration: Literal["action", "parameter"] = "action"
    exploration_noise: Positive = 0.3
    # NES
    population: Population = 64
    iterations: Count = 100
    sigma: Positive = 0.1
    step_size: Positive = 0.05
    action_noise: Positive | None = None


def given(**values: Any) -> dict[str, Any]:
    """The values that were really given: None stands for "use the next default"."""
    return {key: value for key, value in values.items() if value is not None}
