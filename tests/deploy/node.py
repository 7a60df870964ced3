"""Stands in for a node beside the real controllers: runs their pods, and reports on them."""

import contextlib
import itertools
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta

from tests.deploy.chart import by_name
from tests.deploy.kubelet import HostsFile, Pod

# Taken off every pod's minReadySeconds alike, so the order of a rollout stays as it is.
_SKIPPED = timedelta(seconds=15)
_POLL_SECONDS = 0.5


class Node:
    """`images` gives the further variables that make a process the one in that image."""

    def __init__(self, api, namespace, folder, images):
        self._http, self._folder, self._images = api.http, folder, images
        self._path = f"/api/v1/namespaces/{namespace}"
        self._addresses = (f"127.0.2.{host}" for host in itertools.count(1))
        self._ready, self._leaving = set(), {}
        self.pods = {}
        self.endpoints = []  # of the routers' Service

    def __enter__(self):
        self._stack = contextlib.ExitStack()
        self._threads = self._stack.enter_context(ThreadPoolExecutor(16))
        self._hosts = self._stack.enter_context(HostsFile(self._folder / "hosts"))
        return self

    def __exit__(self, *exception):
        self._stack.close()

    def run_until(self, is_done, seconds=600):
        deadline = time.monotonic() + seconds
        while not is_done():
            assert time.monotonic() < deadline, f"ready: {self._ready}, of {list(self.pods)}"
            self._sync()
            time.sleep(_POLL_SECONDS)

    def _sync(self):
        for each in self._list("pods"):
            name = each["metadata"]["name"]
            if name not in self.pods:
                self._start(name, each)
            elif "deletionTimestamp" in each["metadata"]:
                self._stop(name)
            elif (is_ready := self.pods[name].passes("readinessProbe")) != (name in self._ready):
                self._report(name, is_ready)
        self.endpoints = [
            self.pods[name] for name in self._ready if self.pods[name].container["name"] == "router"
        ]
        self._hosts.publish(self._list("services"), self.pods.values())

    def _list(self, kind):
        return self._http.get(f"{self._path}/{kind}").raise_for_status().json()["items"]

    def _start(self, name, body):
        # A pod on no node would be deleted with no grace period.
        model_version = {"metadata": {"name": name}, "target": {"name": "node"}}
        self._http.post(f"{self._path}/pods/{name}/binding", json=model_version).raise_for_status()
        secrets = by_name(each | {"kind": "Secret"} for each in self._list("secrets"))
        pod = self.pods[name] = Pod(body, next(self._addresses), secrets, self._folder / name)
        pod.env |= self._images[pod.container["image"]]
        # All share one network here, in which two routers cannot both listen everywhere.
        pod.command = [word.replace("=0.0.0.0", f"={pod.address}") for word in pod.command]
        pod.start(self._stack)

    def _stop(self, name):
        self._ready.discard(name)
        if name not in self._leaving:
            self._leaving[name] = self._threads.submit(self.pods[name].terminate)
        elif self._leaving[name].done():
            assert self._leaving[name].result() == 0
            self._http.delete(f"{self._path}/pods/{name}", params={"gracePeriodSeconds": 0})
            del self.pods[name]

    def _report(self, name, is_ready):
        self._ready ^= {name}
        since = (datetime.now(UTC) - _SKIPPED).strftime("%Y-%m-%dT%H:%M:%SZ")
        ready = {"type": "Ready", "status": str(is_ready), "lastTransitionTime": since}
        self._http.patch(
            f"{self._path}/pods/{name}/status",
            json={"status": {"phase": "Running", "conditions": [ready]}},
            headers={"content-type": "application/merge-patch+json"},
        ).raise_for_status()
