"""Lays out the files through which Linux describes RDMA devices, in a folder of the test's."""

from pdmesh.kv_transfer.transport import rdma


class RdmaFiles:
    def __init__(self, folder, monkeypatch):
        self._sysfs = folder / "sys"
        self._device_files = folder / "infiniband"
        self._device_files.mkdir()
        self._num_devices = 0
        monkeypatch.setattr(rdma, "SYSFS", self._sysfs)
        monkeypatch.setattr(rdma, "DEVICE_FILES", self._device_files)

    def add_device(self, name, state="4: ACTIVE", has_file=True):
        verbs = f"uverbs{self._num_devices}"
        self._num_devices += 1
        self._write(f"class/infiniband/{name}/ports/1/state", state)
        self._write(f"class/infiniband_verbs/{verbs}/ibdev", name)
        if has_file:
            (self._device_files / verbs).touch()

    def load_module(self, name):
        self._write(f"module/{name}/initstate", "live")

    def _write(self, path, line):
        (self._sysfs / path).parent.mkdir(parents=True)
        (self._sysfs / path).write_text(f"{line}\n")
