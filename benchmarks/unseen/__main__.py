"""Makes the checks of `python -m blind` on these faults."""

from blind.__main__ import main

from . import FAULTS

main(FAULTS)
