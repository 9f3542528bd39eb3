"""One of the other processes of --devices."""

import os
import sys
from contextlib import suppress

from topwork.finetune.core.errors import TeamBroken
from topwork.finetune.member import Member

if __name__ == "__main__":
    meeting, rank, count = sys.argv[1], *map(int, sys.argv[2:])
    os.write(sys.stdout.fileno(), b"ready\n")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # Nobody reads that pipe any more.
    member = Member(rank, init_method=meeting, rank=rank, world_size=count)
    with suppress(TeamBroken), member.taking_part():
        pass
