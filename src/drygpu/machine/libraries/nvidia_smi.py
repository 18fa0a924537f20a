"""`nvidia-smi` for the virtual GPUs: its table, `-L`, `--query-gpu` and `--query-compute-apps`."""

from __future__ import annotations

import argparse
import sys
import time
from collections.abc import Sequence

from drygpu.machine.libraries import gpu_status
from drygpu.machine.libraries.gpu_status import Gpu
from drygpu.protocol import records
from drygpu.settings import Settings

_INVALID_ARGUMENT, _NOT_FOUND = 2, 6  # the real program's exit statuses
_UNITS = {"memory": "MiB", "used_memory": "MiB", "used_gpu_memory": "MiB", "utilization": "%", "power": "W"}
_SYNONYMS = {"gpu_name": "name", "gpu_uuid": "uuid", "gpu_bus_id": "pci.bus_id", "used_gpu_memory": "used_memory"}
_SENSORS = ("utilization.gpu", "utilization.memory", "temperature.gpu", "power.draw")
_WIDTHS = (41, 24, 22)  # of the table's columns


def main(name: str, words: Sequence[str]) -> int:
    settings = Settings.from_environment() or Settings(gpus=0)
    records.start(settings)
    records.write_note("nvidia-smi was drygpu's stand-in. Memory in use is what PyTorch has reserved; sensors read 0.")
    parser = argparse.ArgumentParser(name, allow_abbrev=False)
    parser.add_argument("-L", "--list-gpus", action="store_true")
    parser.add_argument("-i", "--id")
    parser.add_argument("-l", "--loop", type=float, nargs="?", const=5.0)
    for option in ("--query-gpu", "--query-compute-apps", "--format"):
        parser.add_argument(option, default="")
    options, unknown = parser.parse_known_args(words)
    if unknown:  # such as `topo -m`, which scripts run only for their logs
        records.write_note(f"`nvidia-smi {' '.join(words)}` is not emulated, and printed nothing.")
        return 0
    if (options.query_gpu or options.query_compute_apps) and "csv" not in _split(options.format):
        print("\"--format=\" switch is missing. Please run 'nvidia-smi -h' for help.")
        return _INVALID_ARGUMENT
    with_header = "noheader" not in options.format
    while True:
        gpus = gpu_status.gpus(settings)
        if options.id is not None:
            gpus = [
                gpu for each in _split(options.id) for gpu in gpus if each in (str(gpu.index), gpu.uuid, gpu.bus_id)
            ]
        if not gpus:
            print("No devices were found")
            return _NOT_FOUND
        sys.stdout.writelines(f"{line}\n" for line in _lines(options, gpus, settings, with_header))
        if not options.loop:
            return 0
        sys.stdout.flush()
        with_header = False
        time.sleep(options.loop)


def _split(text: str) -> list[str]:
    return [part.strip() for part in text.split(",")]


def _lines(options: argparse.Namespace, gpus: list[Gpu], settings: Settings, with_header: bool) -> list[str]:
    if options.list_gpus:
        return [f"GPU {gpu.index}: {gpu.name} (UUID: {gpu.uuid})" for gpu in gpus]
    if not (options.query_gpu or options.query_compute_apps):
        return _table(gpus)
    rows = [_fields(gpu, settings) for gpu in gpus]
    if options.query_compute_apps:
        rows = [
            row | {"pid": pid, "name": "python", "process_name": "python", "used_memory": size >> 20}
            for row, gpu in zip(rows, gpus, strict=True)
            for pid, size in gpu.processes.items()
        ]
    names = _split(options.query_gpu or options.query_compute_apps)
    units = [_UNITS.get(name.partition(".")[0]) for name in names]

    def cell(row: dict[str, object], name: str, unit: str | None) -> str:
        if (value := row.get(_SYNONYMS.get(name, name))) is None:
            records.write_note(f"nvidia-smi gave [N/A] for {name}, which a virtual GPU does not have.")
            return "[N/A]"
        return f"{value} {unit}" if unit and "nounits" not in options.format else str(value)

    header = ", ".join(f"{name} [{unit}]" if unit else name for name, unit in zip(names, units, strict=True))
    return [header] * with_header + [
        ", ".join(cell(row, *pair) for pair in zip(names, units, strict=True)) for row in rows
    ]


def _fields(gpu: Gpu, settings: Settings) -> dict[str, object]:
    """A GPU's values, by the names that `--query-gpu` takes."""
    return {
        "timestamp": time.strftime("%Y/%m/%d %H:%M:%S.000"),
        "driver_version": gpu_status.DRIVER_VERSION,
        "count": settings.gpus,
        "index": gpu.index,
        "name": gpu.name,
        "uuid": gpu.uuid,
        "pci.bus_id": gpu.bus_id,
        "compute_cap": "{}.{}".format(*settings.model.capability),
        "compute_mode": "Default",
        "pstate": "P0",
        "memory.total": gpu.total >> 20,
        "memory.reserved": 0,
        "memory.used": gpu.used >> 20,
        "memory.free": (gpu.total - gpu.used) >> 20,
        **dict.fromkeys(_SENSORS, 0),
    }


def _table(gpus: list[Gpu]) -> list[str]:
    inner = sum(_WIDTHS) + 2

    def cells(*texts: str) -> str:
        left, middle, right = (width - 2 for width in _WIDTHS)
        return f"| {texts[0]:<{left}} | {texts[1]:>{middle}} | {texts[2]:>{right}} |"

    def wide(text: str) -> str:
        return f"| {text:<{inner - 2}} |"

    driver, cuda = gpu_status.DRIVER_VERSION, "{}.{}".format(*gpu_status.CUDA_VERSION)
    edge, rule = f"+{'-' * inner}+", f"+{'+'.join('-' * width for width in _WIDTHS)}+"
    lines = [
        time.ctime(),
        edge,
        wide(f"NVIDIA-SMI {driver:<22} Driver Version: {driver:<14} CUDA Version: {cuda}"),
        rule,
    ]
    lines.append(cells("GPU  Name                 Persistence-M", "Bus-Id          Disp.A", "Volatile Uncorr. ECC"))
    lines.append(cells("Fan  Temp   Perf          Pwr:Usage/Cap", "Memory-Usage", "GPU-Util  Compute M."))
    lines.append(f"|{'+'.join('=' * width for width in _WIDTHS)}|")
    for gpu in gpus:
        memory = f"{gpu.used >> 20}MiB / {gpu.total >> 20:>6}MiB"
        lines.append(cells(f"{gpu.index:>3}  {gpu.name:<30} On", f"{gpu.bus_id} Off", "0"))
        lines += [cells("N/A    0C    P0              0W /   N/A", memory, "0%      Default"), rule]
    lines += [
        "",
        edge,
        wide("Processes:"),
        wide(f"{' GPU   GI   CI              PID   Type   Process name':<77}GPU Memory"),
    ]
    processes = [
        f"{gpu.index:>4}   N/A  N/A {pid:>15}      C   python{size >> 20:>37}MiB"
        for gpu in gpus
        for pid, size in gpu.processes.items()
    ]
    return [*lines, f"|{'=' * inner}|", *map(wide, processes or [" No running processes found"]), edge]
