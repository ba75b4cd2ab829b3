"""Carries out faults on the run's own processes, and ends each as a supervisor would."""

import signal

# SIGQUIT ends PostgreSQL with no checkpoint, so that it has to recover from its log.
_ENDS = {"kill": signal.SIGKILL, "restart": signal.SIGINT, "crash": signal.SIGQUIT}


class Havoc:
    def __init__(self, cluster, postgres, over):
        self._cluster, self._over = cluster, over
        self._targets = cluster.parts | {"redis": [cluster.redis], "postgres": [postgres]}
        self.exits = []

    def inflict(self, fault):
        """Returns once the target is back."""
        target = self._targets[fault.kind][fault.index]
        match *fault.action.split(), fault.kind:
            case "empty", _:
                target.client.flushall()
            case "cut", "from", peer, _:
                with self._cluster.cut(target.name, peer, forget=fault.forgets):
                    self._over.wait(fault.lasts)
            case "freeze", "postgres":
                with target.frozen():
                    self._over.wait(fault.lasts)
            case "freeze", _:
                target.process.send_signal(signal.SIGSTOP)
                self._over.wait(fault.lasts)
                target.process.send_signal(signal.SIGCONT)
            case _, "redis" | "postgres":
                target.process.send_signal(_ENDS[fault.action])
                target.process.wait(60)
                self._over.wait(fault.lasts)
                target.start()
            case _:
                target.kill()
                self._over.wait(fault.lasts)
                self._start(target)

    def revive(self, but):
        """Start again, and note, each process that has ended with no fault under way on it."""
        for kind, parts in self._cluster.parts.items():
            for index, part in enumerate(parts):
                if (kind, index) not in but and (status := part.process.poll()) is not None:
                    self.exits.append(f"{part.name} with status {status}")
                    self._start(part)

    def _start(self, part):
        """A process that finds no database at its start says so and exits, and is started again."""
        part.start()
        while not self._over.wait(0.5):
            if part.process.poll() is not None:
                part.start()
            elif part.answers_ready():
                return
