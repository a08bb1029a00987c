"""Run distill from a checkout. With no arguments, print cartpole's coefficient matrix."""

import sys

try:
    from distill.commands.main import main
except KeyboardInterrupt:
    sys.exit(130)

if __name__ == "__main__":
    main(sys.argv[1:] or ["--env", "cartpole"])
