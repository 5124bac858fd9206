"""Becomes another program, which then dies with the server as any child does."""

import os

from duolane.server.execution.workers.child import enter_child

if __name__ == "__main__":
    command = enter_child()
    os.execv(command[0], command)
