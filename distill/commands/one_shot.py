"""The one-shot form that users of the published Synthify script type."""

import itertools
import re
from pathlib import Path

import click

import distill
from distill.commands import console
from distill.core.config import has_entry, load_config
from distill.evaluation import summaries
from distill.evaluation.figures import Figures
from distill.exporting.csv import to_csv
from distill.task.sources import resolve_env
from distill.verification.stored import Checked

FLAGS = ("--env", "--do_eval", "--test_episodes", "--do_retrain")


@click.command(epilog="For everything else, see the commands: fit --help, refine --help and so on.")
@click.option("--env", default="cartpole", show_default=True, help="The environment.")
@click.option("--do_eval", is_flag=True, help="First test the network.")
@click.option(
    "--test_episodes",
    type=click.IntRange(1),
    default=50,
    show_default=True,
    help="Episodes of that test.",
)
@click.option("--do_retrain", is_flag=True, help="First train a new network into this folder.")
def one_shot(env: str, do_eval: bool, test_episodes: int, do_retrain: bool) -> None:
    """Print the coefficient matrix. A configs.json in this folder is used, with its model_path."""
    name, teacher = resolve_env(env).name, None
    config = Path("configs.json") if has_entry(Path("configs.json"), name) else None
    if do_retrain:
        teacher = _claim(re.sub(r"\W+", "_", name))
        try:
            distill.train(env, teacher, config=config)
        finally:
            if not teacher.stat().st_size:
                teacher.unlink()
        console.tell(f"Trained {teacher}.")
    if do_eval:
        horizon = load_config(name, config).train.get("test_episodes_len")
        run = distill.evaluate(
            env, teacher=teacher, config=config, episodes=test_episodes, horizon=horizon
        ).teacher
        assert run is not None
        lines = [f"# mean return of the network: {run.return_mean:.6g}"]
        if run.safe_rate is not None:
            successes = round(run.safe_rate * test_episodes)
            lines.insert(0, f"# Success: {successes}  Fail: {test_episodes - successes}")
        console.show(False, {}, lines)
    controller = distill.fit(env, teacher, config=config)
    if taught_by := Figures.from_metrics(controller.metrics).teacher_name:
        console.tell(summaries.teacher(taught_by))
    console.show(
        False, {}, [to_csv(Checked(controller, Figures.from_metrics(controller.metrics).statement))]
    )


def _claim(stem: str) -> Path:
    """Create a file under a name that nothing has yet."""
    for number in itertools.count(1):
        path = Path(f"{stem}.safetensors" if number == 1 else f"{stem}-{number}.safetensors")
        try:
            path.touch(exist_ok=False)
        except FileExistsError:
            continue
        return path
    raise AssertionError
