"""Reads one GPU through NVML. Counts that it had at the first look are not this job's."""

import threading
from collections.abc import Callable
from typing import Any

from distlog.events import hardware
from distlog.events.codec import Payload
from distlog.events.hardware import INTEGRATION_NAME, DeviceReport, Gpu, GpuSample
from distlog.events.job import Unavailable
from distlog.recording.guard import guarded

_XID_WAIT_MS = 1000  # after that, the listener checks whether it is still wanted
_SLOWING_BITS = sum(hardware.SLOWED_BY)


class GpuReader:
    """`look` may hang, so it runs in a `Probe`. `tell` is called from other threads."""

    def __init__(self, uuid: str, tell: Callable[[Payload], object]) -> None:
        self.uuid, self._tell = uuid, tell
        self.sample: GpuSample | None = None  # its rank is yet to be filled in
        self.is_wanted = True
        self._nvml: Any = None
        self._handle: Any = None
        self._index = 0
        self._counts: dict[str, int] = {}
        self._links_up: list[int] = []

    def look(self) -> None:
        if self.is_wanted and (self._handle is not None or self._open()):
            self._look_for_errors()
            self.sample = self._read_sample()

    def _open(self) -> bool:
        try:
            import pynvml  # only a job that uses a GPU pays for this
        except ImportError as error:
            return self._give_up(f"nvidia-ml-py cannot be imported: {error}")
        self._nvml = pynvml
        try:
            pynvml.nvmlInit()
            handle = pynvml.nvmlDeviceGetHandleByUUID(self.uuid)
            self._index = pynvml.nvmlDeviceGetIndex(handle)
        except pynvml.NVMLError as error:
            self._note_if_lost(error)  # it was there when the rank named it
            return self._give_up(f"NVML cannot read {self.uuid}: {error}")
        self._handle = handle
        hears_xids = self._start_listening()
        links = range(pynvml.NVML_NVLINK_MAX_LINKS)
        self._links_up = [link for link in links if self._ask("NvLinkState", link)]
        pci = self._ask("PciInfo")
        gpu = Gpu(
            uuid=self.uuid,
            index=self._index,
            name=self._ask("Name"),
            bus_id=pci.busId if pci else None,
            hears_xids=hears_xids,
        )
        self._tell(gpu)
        return True

    def _give_up(self, reason: str) -> bool:
        self.is_wanted = False
        self._tell(Unavailable(hook="NVML", reason=reason, integration=INTEGRATION_NAME))
        return False

    def _ask(self, name: str, *arguments: int) -> Any:
        """Returns None for what this GPU or its driver does not give."""
        try:
            return getattr(self._nvml, f"nvmlDeviceGet{name}")(self._handle, *arguments)
        except self._nvml.NVMLError as error:
            self._note_if_lost(error)
            return None

    def _note_if_lost(self, error: Any) -> None:
        if error.value == self._nvml.NVML_ERROR_GPU_IS_LOST and self.is_wanted:
            self.is_wanted = False
            self._report(hardware.LOST)

    def _report(self, what: str, number: int | None = None) -> None:
        self._tell(DeviceReport(device=self.uuid, what=what, number=number))

    def _start_listening(self) -> bool:
        nvml = self._nvml
        try:
            events = nvml.nvmlEventSetCreate()
            nvml.nvmlDeviceRegisterEvents(self._handle, nvml.nvmlEventTypeXidCriticalError, events)
        except nvml.NVMLError:
            return False
        threading.Thread(target=self._listen, args=(events,), daemon=True).start()
        return True

    @guarded
    def _listen(self, events: Any) -> None:
        """This has a thread of its own, since the Xid that explains a hung call comes during it."""
        nvml = self._nvml
        while self.is_wanted:
            try:
                self._report(hardware.XID, nvml.nvmlEventSetWait(events, _XID_WAIT_MS).eventData)
            except nvml.NVMLError as error:
                if error.value != nvml.NVML_ERROR_TIMEOUT:
                    return
        nvml.nvmlEventSetFree(events)

    def _look_for_errors(self) -> None:
        nvml = self._nvml
        for what, kind in (
            (hardware.ECC, nvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED),
            (hardware.CORRECTED_ECC, nvml.NVML_MEMORY_ERROR_TYPE_CORRECTED),
        ):
            self._count(what, self._ask("TotalEccErrors", kind, nvml.NVML_VOLATILE_ECC))
        if rows := self._ask("RemappedRows"):
            corrected, uncorrected, _, has_failed = rows
            self._count(hardware.ROWS_REMAPPED, corrected + uncorrected)
            self._count(hardware.REMAP_FAILED, has_failed)
        for link in list(self._links_up):
            if self._ask("NvLinkState", link) == nvml.NVML_FEATURE_DISABLED:
                self._links_up.remove(link)
                self._report(hardware.NVLINK_DOWN, link)

    def _count(self, what: str, total: int | None) -> None:
        if total is not None:
            if (added := total - self._counts.get(what, total)) > 0:
                self._report(what, added)
            self._counts[what] = total

    def _read_sample(self) -> GpuSample | None:
        nvml = self._nvml
        rates, memory = self._ask("UtilizationRates"), self._ask("MemoryInfo")
        reasons = self._ask("CurrentClocksEventReasons")
        if reasons is None:  # drivers before 535 have only the older name
            reasons = self._ask("CurrentClocksThrottleReasons")
        sample = GpuSample(
            rank=0,
            gpu=self._index,
            utilization_percent=rates.gpu if rates else None,
            celsius=self._ask("Temperature", nvml.NVML_TEMPERATURE_GPU),
            watts=_watts(self._ask("PowerUsage")),
            clock_mhz=self._ask("ClockInfo", nvml.NVML_CLOCK_SM),
            used_bytes=memory.used if memory else None,
            slowed_by=None if reasons is None else reasons & _SLOWING_BITS,
        )
        return sample if self.is_wanted else None


def _watts(milliwatts: int | None) -> int | None:
    return None if milliwatts is None else round(milliwatts / 1000)
