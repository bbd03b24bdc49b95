"""The least that a durable task can cost: python floor.py TASKS MODE. Prints the seconds for them all.

"inline" is one synced commit a task. "process" also has each result come from a process that was forked ahead.
"""

import os
import socket
import sqlite3
import sys
import time


def fork():
    ours, theirs = socket.socketpair()
    if not os.fork():
        ours.close()
        if value := theirs.recv(32):
            theirs.send(b"%d" % (int(value) + 1))
        os._exit(0)
    theirs.close()
    return ours


def in_processes(size):
    value, ahead = 0, fork()
    for _ in range(size):
        with ahead as child:
            child.send(b"%d" % value)
            ahead = fork()
            yield (value := int(child.recv(32)))
        os.wait()
    ahead.close()


def main(size, mode):
    database = sqlite3.connect("floor.db", isolation_level=None)
    database.executescript("PRAGMA journal_mode=WAL; PRAGMA synchronous=FULL; CREATE TABLE result (value)")
    began = time.perf_counter()
    for value in in_processes(size) if mode == "process" else range(1, size + 1):
        database.execute("INSERT INTO result VALUES (?)", [value])
    print(time.perf_counter() - began)
    assert database.execute("SELECT count(*), max(value) FROM result").fetchone() == (size, size)


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2])
