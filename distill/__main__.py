"""`python -m distill`."""

from distill.commands.main import main

main()
