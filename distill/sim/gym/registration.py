"""Registering the built-in plants with Gymnasium, without parsing their equations."""

import tomllib

import gymnasium

from distill.core import bundled

_ENTRY_POINT = "distill.sim.gym.plant_env:PlantEnv"


def register_plants() -> None:
    for name in bundled.plant_names():
        if f"distill/{name}-v0" not in gymnasium.registry:
            file = tomllib.loads((bundled.ENVS / f"{name}.toml").read_text("utf-8"))
            gymnasium.register(
                f"distill/{name}-v0",
                _ENTRY_POINT,
                max_episode_steps=file["horizon"],
                kwargs={"name": name},
            )
    if "distill/plant-v0" not in gymnasium.registry:
        example = {"name": "pendulum", "path": str(bundled.ENVS / "pendulum.toml")}
        gymnasium.register("distill/plant-v0", _ENTRY_POINT, kwargs=example)
