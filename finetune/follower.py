"""One of the other processes of --devices."""

import os
import sys
from contextlib import suppress

from topwork.finetune.errors import TeamBroken
from topwork.finetune.team import Member

if __name__ == "__main__":
    meeting, rank, count = sys.argv[1], *map(int, sys.argv[2:])
    os.write(sys.stdout.fileno(), b"ready\n")
    with suppress(TeamBroken):  # The leader has gone.
        Member(rank, init_method=meeting, rank=rank, world_size=count).follow()
