"""`python -m anygemm`."""

from anygemm.cli import main

main()
