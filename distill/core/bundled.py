"""Where the built-in plants, their controllers and their settings are."""

from pathlib import Path

PACKAGE = Path(__file__).parents[1]
# A wheel holds them inside the package; a checkout holds them beside it.
_ROOT = PACKAGE / "data" if (PACKAGE / "data").is_dir() else PACKAGE.parent
ENVS = _ROOT / "envs"
CONFIGS = _ROOT / "configs.json"


def plant_names() -> list[str]:
    return sorted(path.stem for path in ENVS.glob("*.toml"))


def builtin_name(typed: str) -> str | None:
    """Return the built-in plant that `Cartpole` or `self-driving` stands for."""
    name = typed.lower().replace("-", "_").replace(" ", "_")
    return name if name in plant_names() else None


def holds(path: Path) -> bool:
    return path.resolve() == CONFIGS.resolve() or path.resolve().parent == ENVS.resolve()
