"""What the observations and actions of Gymnasium's own tasks are, as its documentation has them."""

from typing import Any

import gymnasium as gym

from distill.core.spaces import numbered
from distill.sim.gym.wrappers import is_bookkeeping, wrappers_of

_LANDER = "x y x_velocity y_velocity angle angle_rate left_contact right_contact"
_LEGS = [f"hip_{i}_angle hip_{i}_rate knee_{i}_angle knee_{i}_rate leg_{i}_contact" for i in (1, 2)]
# By the environment's class: the observations, and then each way that it may be acted on.
_LISTED = {
    "CartPoleEnv": ("cart_position cart_velocity pole_angle pole_rate", "push_left push_right"),
    "PendulumEnv": ("cos_angle sin_angle angle_rate", "torque"),
    "MountainCarEnv": ("position velocity", "push_left coast push_right"),
    "Continuous_MountainCarEnv": ("position velocity", "force"),
    "AcrobotEnv": (
        "cos_angle_1 sin_angle_1 cos_angle_2 sin_angle_2 rate_1 rate_2",
        "negative_torque no_torque positive_torque",
    ),
    "LunarLander": (
        _LANDER,
        "main_engine side_engines",
        "no_engine left_engine main_engine right_engine",
    ),
    "BipedalWalker": (
        " ".join(["hull_angle hull_rate x_velocity y_velocity", *_LEGS, *numbered("lidar_", 10)]),
        "hip_1 knee_1 hip_2 knee_2",
    ),
    "InvertedDoublePendulumEnv": (
        "cart_position sin_angle_1 sin_angle_2 cos_angle_1 cos_angle_2 cart_velocity rate_1 rate_2",
        "cart_force",
    ),
    "ReacherEnv": (
        "cos_angle_1 cos_angle_2 sin_angle_1 sin_angle_2 target_x target_y rate_1 rate_2 "
        "error_x error_y",
        "torque_1 torque_2",
    ),
}
# MuJoCo tasks that observe qpos and then qvel, and how many positions they leave out by default.
_BY_JOINTS = {
    "HopperEnv": 1, "Walker2dEnv": 1, "HalfCheetahEnv": 1, "SwimmerEnv": 2, "AntEnv": 2,
    "HumanoidEnv": 2, "HumanoidStandupEnv": 2, "InvertedPendulumEnv": 0,
}  # fmt: skip
_JOINTS = {
    "rootx": "x", "rootz": "z", "rooty": "torso", "slider1": "x", "slider2": "y",
    "free_body_rot": "tip", "slider": "cart", "hinge": "pole",
}  # fmt: skip
# By MuJoCo's joint type (free, ball, slide, hinge): its positions, its velocities and its drive.
_KINDS = (
    (
        "x y z qw qx qy qz",
        "x_velocity y_velocity z_velocity roll_rate pitch_rate yaw_rate",
        "drive",
    ),
    ("qw qx qy qz", "roll_rate pitch_rate yaw_rate", "torque"),
    ("position", "velocity", "force"),
    ("angle", "rate", "torque"),
)


def titles_of(env: gym.Env, states: tuple[str, ...], actions: tuple[str, ...]) -> dict[str, str]:
    """By numbered name. Empty where a wrapper or a subclass may have changed what they mean."""
    kind = type(env.unwrapped)
    own = kind.__module__.startswith("gymnasium.envs.")
    if not (own and all(map(is_bookkeeping, wrappers_of(env)))):
        return {}
    if kind.__name__ in _BY_JOINTS:
        seen, *ways = _by_joints(env.unwrapped, _BY_JOINTS[kind.__name__])
    else:
        seen, *ways = map(str.split, _LISTED.get(kind.__name__, ("",)))
    taken = next((way for way in ways if len(way) == len(actions)), [])
    # Further observations, such as contact forces, keep their numbers.
    titles = dict(zip(states, seen, strict=False)) | dict(zip(actions, taken, strict=False))
    return titles if len(set(titles.values())) == len(titles) else {}


def _by_joints(env: Any, left_out: int) -> tuple[list[str], list[str]]:
    model, joints = env.model, []
    for index, kind in enumerate(model.jnt_type):
        name = model.joint(index).name.replace("_joint", "")
        name = _JOINTS.get(name, name.removesuffix("_rot"))
        joints.append([[f"{name}_{word}" for word in part.split()] for part in _KINDS[kind]])
    positions, velocities = ([name for joint in joints for name in joint[i]] for i in (0, 1))
    left_out *= getattr(env, "_exclude_current_positions_from_observation", True)
    driven = model.actuator_trnid[model.actuator_trntype == 0, 0]  # those that drive a joint
    return positions[left_out:] + velocities, [joints[index][2][0] for index in driven]
