"""Settings, with their ranges. Flags, config files and keyword arguments all end here.

A field with an `Option` is also a flag of each command that `options.py` lists its schema for.
"""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, model_validator

from distill.core.flags import HARDWARE, LAW, LOG, LONG, MAIN, OPENING, OPTIMISER, RUN, Option
from distill.core.schema import (
    MAX_REGIONS,
    Count,
    Finite,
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
Numbers = Annotated[list[Finite], Field(min_length=1)]
EpisodeCount = Annotated[int, Field(ge=1, le=1_000_000)]
# The keyword `margin`: safety must also hold with the applied action scaled by 1 ± this.
GainTolerance = Annotated[float, Field(ge=0, lt=1)]
DEFAULT_GAIN_TOLERANCE = 0.05
ACTIVATION_NAMES = (
    "relu", "tanh", "elu", "leaky_relu", "gelu", "silu", "selu", "celu", "mish", "relu6", "sigmoid",
    "softplus", "softsign", "hardtanh", "hardswish",
)  # fmt: skip

# Options that several schemas have.
SeedOption = Annotated[Seed, Option("Seed of every random choice.", RUN)]
_Horizon = Annotated[Horizon | None, Option("Steps per episode.", RUN, default="the environment's")]
_Device = Annotated[
    str,
    Option(
        "cpu, cuda, cuda:N, or auto: a GPU for large searches.",
        RUN,
        "DEVICE",
        examples=("cpu", "cuda"),
    ),
]
_ActionNoise = Annotated[
    Positive | None,
    Option("For searches on return: set sigma so that actions move by D.", OPTIMISER, "D"),
]
_POPULATION = Option("Candidates per generation.", OPTIMISER)
_ITERATIONS = Option("Generations.", OPTIMISER)
_SIGMA = Option("Size of the perturbations.", OPTIMISER)
_STEP_SIZE = Option("Size of the steps.", OPTIMISER)
_FRESH_EPISODES = "1000 on plants, else 20"


class SearchSettings(Schema):
    """The optimiser and its options. Each goal has its own default for what is left as None."""

    optimizer: Annotated[
        Literal["es", "nes", "cem", "lstsq"], Option("No setting needs tuning.", OPTIMISER)
    ] = "es"
    population: Annotated[Population | None, _POPULATION] = None
    iterations: Annotated[Count | None, _ITERATIONS] = None
    sigma: Annotated[Positive | None, _SIGMA] = None
    step_size: Annotated[Positive | None, _STEP_SIZE] = None
    adam: Annotated[bool, Option("es: take Adam steps.", OPTIMISER)] = False
    l2: Annotated[NonNegative, Option("es: L2 decay of the parameters.", OPTIMISER)] = 0.0
    ranks: Annotated[bool, Option("es: weight by centred ranks.", OPTIMISER)] = False
    top_pairs: Annotated[Count | None, Option("es: use only the best pairs.", OPTIMISER)] = None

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


class SamplingSettings(SearchSettings):
    """How much a search runs. `refine` has flags for these, and keeps a controller's others."""

    seed: SeedOption = 0
    episodes: Annotated[
        EpisodeCount | None,
        Option("Teacher episodes to fit to.", RUN, default="2048 on plants, else 48"),
    ] = None
    eval_episodes: Annotated[
        EpisodeCount | None, Option("Fresh episodes to report on.", RUN, default=_FRESH_EPISODES)
    ] = None
    horizon: _Horizon = None
    budget: Annotated[
        Count | None,
        Option(
            "Most environment steps.",
            RUN,
            "STEPS",
            default="for goal return on Gymnasium tasks, 1,000,000 to fit and 300,000 to refine",
        ),
    ] = None
    action_noise: _ActionNoise = None


class FitSettings(SamplingSettings):
    """A controller stores these as its `settings`."""

    goal: Annotated[
        GoalName, Option("Closest to the teacher; closest that is safe; or highest return.")
    ] = "match"
    margin: Annotated[
        GainTolerance, Option("Goal safe: also safe with the action scaled by 1 ± X.", LAW)
    ] = DEFAULT_GAIN_TOLERANCE
    regions: Annotated[
        int,
        Field(ge=1, le=MAX_REGIONS),
        Option("Up to K linear laws, and a linear gate that picks one.", LAW, "K"),
    ] = 1
    features: Annotated[
        list[str] | None, Field(min_length=1), Option("Use only these states.", LAW)
    ] = None
    max_features: Annotated[
        Count | None, Option("Use at most N states, which the fit chooses.", LAW)
    ] = None
    bias: Annotated[bool, Option("Keep the bias at zero.", LAW, spelling="--no-bias")] = True
    names: Annotated[list[str] | None, Option("Names for the states.", LAW)] = None
    labels: Annotated[
        Literal["actor", "critic"],
        Option("Imitate the actor, or actions improved by its critic.", LAW),
    ] = "actor"
    memory: Annotated[
        Literal["none", "rates", "observer"] | None,
        Option("On a plant: what the law adds to its sensors.", LAW, default="what the rig needs"),
    ] = None
    integrate: Annotated[
        list[str] | None,
        Field(min_length=1),
        Option(
            "On a plant: add the integrals of these sensors, or none.", LAW, default="as needed"
        ),
    ] = None

    @property
    def asks_for_memory(self) -> bool:
        return self.memory not in (None, "none") or self.integrate not in (None, ["none"])

    @model_validator(mode="after")
    def _options_fit_the_goal(self) -> "FitSettings":
        if self.asks_for_memory and self.labels != "actor":
            raise ValueError("a law with memory imitates the actor, so leave out --labels critic.")
        if self.optimizer == "lstsq" and self.goal != "match":
            raise ValueError(f"lstsq can only match; goal {self.goal} needs es, nes or cem.")
        if self.action_noise and self.goal != "return":
            raise ValueError("action_noise sets sigma for searches on return; add --goal return.")
        if self.action_noise and self.sigma:
            raise ValueError("action_noise and sigma set the same thing; give one of them.")
        return self


class Where(Schema):
    """Where to refine, and how much that counts."""

    reset_seed: Annotated[
        Seed | None, Option("Or the episode with this reset seed, as `evaluate` lists them.")
    ] = None
    radius: Annotated[
        NonNegative, Option("Also starts within R times each state's spread.", MAIN, "R")
    ] = 0.0
    weight: Annotated[
        Share, Option("Share of the local term, against drift elsewhere.", MAIN, "W")
    ] = 0.5


class Compute(Schema):
    """How a long search runs. None of this changes a result."""

    ray: Annotated[str | None, Option("Run episodes on this Ray cluster.", LONG, "ADDRESS")] = None
    resume: Annotated[
        bool, Option("Go on with the interrupted run that has this output.", LONG)
    ] = False


class RunSettings(Schema):
    """Of the fresh episodes that a controller is judged on."""

    episodes: Annotated[
        EpisodeCount | None, Option("Episodes to run.", default=_FRESH_EPISODES)
    ] = None
    seed: SeedOption = 0
    horizon: _Horizon = None


class EvaluateSettings(RunSettings):
    episodes: Annotated[
        EpisodeCount | None,
        Option("Episodes to run.", default=f"{_FRESH_EPISODES}; 1 per given start"),
    ] = None
    reset_seed: Annotated[Seed | None, Option("Replay the episode with this reset seed.")] = None
    gain: Annotated[NonNegative, Option("Multiply the applied action by X.", HARDWARE)] = 1.0
    delay: Annotated[
        int,
        Field(ge=0, le=10_000),
        Option("Apply each action this many steps late.", HARDWARE, "STEPS"),
    ] = 0
    disturbance: Annotated[
        str | Finite | list[Finite] | None,
        Option(
            "In place of a plant's random one: steady, or with changes at given steps, "
            'as "1;20:-1".',
            HARDWARE,
            "VALUES",
        ),
    ] = None
    sensor_error: Annotated[
        str | Finite | list[Finite] | None,
        Option("The same, in place of the random noise of a plant's sensors.", HARDWARE, "VALUES"),
    ] = None
    proposals: Annotated[
        str | float | list[float] | None,
        Option("The same, in place of what the teacher proposes to a shield.", HARDWARE, "VALUES"),
    ] = None


class ShieldSettings(Schema):
    margin: Annotated[
        GainTolerance | None,
        Option(
            "Prove it with the applied action scaled by anything within 1 ± X.",
            default="the margin that it was fitted with",
        ),
    ] = None
    episodes: Annotated[EpisodeCount, Option("Fresh episodes to report on.", RUN)] = 200
    seed: SeedOption = 0


class CertifySettings(Schema):
    margin: Annotated[
        GainTolerance, Option("With the applied action scaled by anything within 1 ± X.")
    ] = 0.0
    budget: Annotated[
        Count | None,
        Option("The work at which a proof gives up.", MAIN, "STEPS", default="by the plant's size"),
    ] = None
    seed: SeedOption = 0
    device: _Device = "auto"


class FalsifySettings(Schema):
    violations: Annotated[Count, Option("Stop after finding this many.")] = 5
    rollouts: Annotated[Count, Option("Most episodes of the network.")] = 400
    seed: SeedOption = 0
    horizon: _Horizon = None
    budget: Annotated[Count | None, Option("Most steps of the network.", RUN, "STEPS")] = None


class TeacherOptions(Schema):
    """What a user may say about a teacher's file."""

    activation: Annotated[
        str | None,
        Option(
            "Between layers: relu, tanh, elu and so on.",
            OPENING,
            "NAME",
            examples=ACTIVATION_NAMES,
        ),
    ] = None
    squash: Annotated[
        Literal["tanh", "clip", "rescale"] | None,
        Option(
            "The output goes through tanh to the limits, is clipped to them, or maps from ±1 "
            "to them. Spell out any other, such as a sigmoid, with --layers.",
            OPENING,
        ),
    ] = None
    layers: Annotated[
        str | None,
        Field(min_length=1, max_length=10_000),
        Option(
            'The forward pass of a state dict, as in "fc1 bn1 relu fc2 tanh".', OPENING, "WORDS"
        ),
    ] = None
    action_scale: Annotated[
        Numbers | None, Option("Multiply the teacher's output by this.", OPENING, "X[,X]")
    ] = None
    action_offset: Annotated[
        Numbers | None, Option("Then add this, before the clip.", OPENING, "X[,X]")
    ] = None
    normalize: Annotated[
        str | bool | None,
        Option("The teacher's VecNormalize, or its mean and variance.", OPENING, "FILE"),
        Option("Go on without such statistics.", OPENING, spelling="--no-normalize"),
    ] = None
    expected_return: Annotated[
        Finite | None,
        Option(
            "Stop if the teacher scores far below this.",
            OPENING,
            default="the return that training saved",
        ),
    ] = None
    trust: Annotated[
        bool, Option("Allow a teacher or a stored environment that runs code.", OPENING)
    ] = False


class LogOptions(Schema):
    """What a user may say about a log. Each answers a question that its numbers can raise."""

    lag: Annotated[
        int | None,
        Field(ge=0, le=1000),
        Option("Pair each action with the state so many rows before it.", LOG, "ROWS"),
    ] = None
    missing: Annotated[
        str | float | None,
        Option(
            "Leave out rows that hold this value, which may be nan; or none.",
            LOG,
            "X",
            examples=("none", "nan"),
        ),
    ] = None
    column_scale: Annotated[
        str | dict[str, Finite] | None,
        Option('Multiply columns, as in "angle=0.01745,volts=0.001".', LOG, "NAME=X[,…]"),
    ] = None


class EnvOptions(Schema):
    """How an environment is made, and where it runs."""

    device: _Device = "auto"
    config: Annotated[
        str | None, Option("A configs.json to lay over the bundled one.", RUN, "FILE")
    ] = None
    env_kwargs: Annotated[
        dict[str, Any] | None, Option("Options for a Gymnasium environment.", OPENING, "JSON")
    ] = None


class Workers(Schema):
    """Apart from `EnvOptions`, because `falsify` runs only plants."""

    workers: Annotated[
        int | None,
        Field(ge=1, le=4096),
        Option("The most processes for Gymnasium episodes.", RUN, default="all cores"),
    ] = None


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

    algo: Annotated[
        Literal["ddpg", "nes"], Option("DDPG, or NES on a small network's weights.")
    ] = "ddpg"
    random_seed: Seed = 0
    actor_structure: Layers | None = None
    max_episode_len: Horizon | None = None
    test_episodes_len: Horizon | None = None
    budget: Annotated[
        Count | None,
        Option("Stop after the round that reaches this many environment steps.", RUN, "STEPS"),
    ] = None
    # DDPG
    critic_structure: Layers = Field(default_factory=lambda: [64, 64])
    actor_lr: Positive = 5e-4
    critic_lr: Positive = 2e-3
    buffer_size: Annotated[int, Field(ge=1, le=100_000_000)] = 500_000
    gamma: Share = 0.98
    tau: Annotated[float, Field(gt=0, le=1)] = 0.02
    max_episodes: Annotated[
        int,
        Field(ge=0),  # 0 stands in files that only load a model
        Option("DDPG: episodes to learn from.", spelling="--episodes"),
    ] = 1280
    minibatch_size: Annotated[int, Field(ge=1, le=1_000_000)] = 256
    updates_per_episode: Count = 8
    exploration: Annotated[
        Literal["action", "parameter"], Option("DDPG: noise on the actions, or on the weights.")
    ] = "action"
    exploration_noise: Positive = 0.3
    # NES
    population: Annotated[Population, _POPULATION] = 64
    iterations: Annotated[Count, _ITERATIONS] = 100
    sigma: Annotated[Positive, _SIGMA] = 0.1
    step_size: Annotated[Positive, _STEP_SIZE] = 0.05
    action_noise: _ActionNoise = None


def given(**values: Any) -> dict[str, Any]:
    """The values that were really given: None stands for "use the next default"."""
    return {key: value for key, value in values.items() if value is not None}
