import pytest

from analysis.io import memory
from analysis.io.errors import InputError

GB = 10**9
LAYOUTS = {
    "v2": ("0::/jobs/7\n", "jobs", "memory.max", "anon 700000000\nfile 200000000\nshmem 0\n"),
    "v1": (
        "5:cpu:/\n4:memory:/jobs/7\n",
        "memory/jobs",
        "memory.limit_in_bytes",
        "rss 1\ntotal_rss 600000000\ntotal_shmem 100000000\ntotal_cache 200000000\n",
    ),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_limit_further_up_and_what_is_in_use_count(layout, tmp_path, monkeypatch):
    membership, group, limit, stat = LAYOUTS[layout]
    for name, text in {
        "proc/self/cgroup": membership,
        "proc/meminfo": "MemTotal: 9000000 kB\nMemAvailable: 8000000 kB\nSwapFree: 0 kB\n",
        f"cgroup/{group}/7/{limit}": "max\n",
        f"cgroup/{group}/{limit}": f"{GB}\n",
        f"cgroup/{group}/memory.stat": stat,
    }.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(memory, "_PROC", tmp_path / "proc")
    monkeypatch.setattr(memory, "_CGROUPS", tmp_path / "cgroup")

    assert memory.machine_memory() == GB
    memory.require_memory(GB // 4, "Reading")  # The kernel can drop the cached files.
    with pytest.raises(InputError, match=r"only 0\.3 GB of memory is free"):
        memory.require_memory(4 * GB // 10, "Reading")
    with pytest.raises(InputError, match=r"half this machine's memory, 0\.5 GB"):
        memory.require_memory(GB, "Reading")
