"""The entry point: picks the command, and turns failures into one line and an exit status."""

import sys
from collections.abc import Sequence

import click

from distill.commands import checking, comparing, console, fitting, one_shot, outputs, plants
from distill.core.errors import DistillError, first_line
from distill.core.interrupts import INTERRUPTED


class _InOrder(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(self.commands)


@click.group(
    cls=_InOrder,
    commands=[
        *(fitting.fit, fitting.refine, checking.evaluate, comparing.compare),
        *(checking.certify, fitting.shield, checking.falsify, outputs.export, outputs.report),
        *(plants.train, plants.envs),
    ],
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
    epilog="Exit status: 0 on success, 1 where a check fails, 2 on bad input.",
)
@click.version_option(package_name="linear-distill")
def commands() -> None:
    """Turn a trained neural controller into u = clip(Wx + b).

    Start with `distill fit cartpole`. The one-shot form `--env cartpole [--do_eval]
    [--test_episodes N] [--do_retrain]` prints just the coefficient matrix.
    """


def main(args: Sequence[str] | None = None) -> None:
    args = list(sys.argv[1:] if args is None else args)
    command = (
        one_shot.one_shot if args and args[0].partition("=")[0] in one_shot.FLAGS else commands
    )
    with console.reporting():
        try:
            sys.exit(command.main(args, "distill", standalone_mode=False))
        except click.ClickException as error:
            error.show()
            sys.exit(2)
        except (DistillError, OSError) as error:
            console.tell(f"Error: {' '.join(str(error).split())}")
            sys.exit(2)
        except (click.Abort, KeyboardInterrupt) as abort:
            console.tell(f"Interrupted. {abort.__cause__ or ''}".strip())
            sys.exit(INTERRUPTED)
        except (MemoryError, RuntimeError) as error:
            if isinstance(error, RuntimeError) and "memory" not in str(error):
                raise
            other = ", or use --device cpu" * ("CUDA" in str(error))
            console.tell(
                f"Error: out of memory; ask for less work at once{other}. {first_line(error)}"
            )
            sys.exit(2)
