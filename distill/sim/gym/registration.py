"""Registering the built-in plants with Gymnasium, without parsing their equations."""

import tomllib

import gymnasium

from distill.core import bundled


def register_plants() -> None:
    for name in bundled.plant_names():
        if f"distill/{name}-v0" not in gymnasium.registry:
            file = tomllib.loads((bundled.ENVS / f"{name}.toml").read_text("utf-8"))
            gymnasium.register(
                f"distill/{name}-v0",
                "distill.sim.gym.plant_env:PlantEnv",
                max_episode_steps=file["horizon"],
                kwargs={"name": name},
            )
