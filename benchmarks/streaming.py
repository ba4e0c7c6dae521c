"""The first epoch and the first step on large sets, local and streamed, beside the other loaders. Linux only.

Usage: .ci/with-s3-server python benchmarks/streaming.py PHOTOS [--only transport,streamed,...] [--rounds 3]
It takes those of the JPEGs in PHOTOS that have ImageNet's size, and needs the `bench` extra, DALI and curl.
benchmarks/README.md has the method.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import chdir, suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import cycle, islice
from pathlib import Path
from statistics import median
from typing import Any

import boto3
from PIL import Image

import speed
from contenders import streaming_peers
from contenders.product import product, settings
from contenders.relay import DelayingRelay
from contenders.running import run
from contenders.work import CLASSES, Work
from trainer.data.formats.tar_members import as_tar
from trainer.storage.objects import ObjectClient

BUCKET, DELAY, IN_A_SHARD, SHARDS, LEAST_PIXELS = "benchmark", 0.03, 96, 160, 150_000
EPOCH = IN_A_SHARD * SHARDS // 64
speed.PEERS |= {name: getattr(streaming_peers, f"{name.lower()}_loop") for name in ("webdataset", "LitData", "DALI")}


@dataclass
class Bench(speed.Bench):
    relay: Any = None
    s3: Any = None  # without the delay

    def samples(self, count: int) -> list[dict[str, bytes]]:
        photos = [path.read_bytes() for path in self.originals]
        return [{"jpg": jpg, "cls": b"%d" % (n % CLASSES)} for n, jpg in enumerate(islice(cycle(photos), count))]

    def shards(self, count: int) -> Work:
        """Copies of ten shards, in a folder of their own."""
        folder = f"tars-{count}"
        if not self.s3.list_objects_v2(Bucket=BUCKET, Prefix=f"{folder}/").get("KeyCount"):
            samples = self.samples(10 * IN_A_SHARD)
            tars = [
                bytes(
                    as_tar(
                        (f"{n}.{end}", one[end]) for n, one in enumerate(samples[at : at + IN_A_SHARD]) for end in one
                    )
                )
                for at in range(0, len(samples), IN_A_SHARD)
            ]
            for number in range(count):
                self.s3.put_object(Bucket=BUCKET, Key=f"{folder}/{number:05}.tar", Body=tars[number % 10])
            os.sync()
        steps = count * IN_A_SHARD // 64
        return Work("glance", self.scratch / f"{folder}.json", 224, 64, steps, steps, url=f"s3://{BUCKET}/{folder}")

    def bytes_of(self, shards: int) -> int:
        self.shards(shards)
        return sum(one["Size"] for one in self.s3.list_objects_v2(Bucket=BUCKET, Prefix=f"tars-{shards}/")["Contents"])

    def linked_photos(self, count: int) -> Path:
        if not (root := self.scratch / f"links-{count}").exists():
            for number, path in enumerate(islice(cycle(sorted(self.photos(5).glob("*/*"))), count)):
                (root / str(number % CLASSES)).mkdir(parents=True, exist_ok=True)
                (root / str(number % CLASSES) / f"{number}.jpg").hardlink_to(path)
        return root


def for_litdata(bench: Bench) -> str:
    from litdata.streaming import Cache

    cache = Cache(str(folder := bench.scratch / "chunks"), chunk_bytes="64MB")
    for number, sample in enumerate(bench.samples(SHARDS * IN_A_SHARD)):
        cache[number] = sample
    cache.done()
    cache.merge()
    for path in folder.iterdir():
        bench.s3.put_object(Bucket=BUCKET, Key=f"chunks/{path.name}", Body=path.read_bytes())
        path.unlink()
    return f"s3://{BUCKET}/chunks"


def transport(bench: Bench) -> None:
    """Whole shards into files, eight at a time."""
    import s3fs
    from litdata.streaming.downloader import S3Downloader

    url, client, files = bench.shards(SHARDS).url, ObjectClient(f"s3://{BUCKET}", 10), s3fs.S3FileSystem()
    objects, litdata = list(client.listed(f"tars-{SHARDS}")), S3Downloader(url, str(bench.scratch), [])

    def by_obstore(found: Any, path: Path) -> None:
        with path.open("wb") as file:
            client.download(found, file)

    def fetch(way: Callable[[Any, Path], None], found: Any) -> None:
        way(found, path := bench.scratch / Path(found.key).name)
        path.unlink()

    ways: dict[str, Callable[[Any, Path], None]] = {
        "obstore": by_obstore,
        "fsspec": lambda found, path: files.get_file(f"{BUCKET}/{found.key}", str(path)),
        "LitData": lambda found, path: litdata.download_file(f"s3://{BUCKET}/{found.key}", str(path)),
    }
    print("\n| Transport | MB/s | CPU seconds a GB |\n|---|---|---|")
    for name, way in ways.items():
        rounds, size = [], sum(one.size for one in objects)
        for _ in range(bench.rounds):
            began, used = time.time(), time.process_time()
            with ThreadPoolExecutor(8) as pool:
                list(pool.map(partial(fetch, way), objects))
            rounds.append((size / 1e6 / (time.time() - began), (time.process_time() - used) / size * 1e9))
        print(
            f"| {name} | {median(one[0] for one in rounds):,.0f} | {median(one[1] for one in rounds):.2f} |", flush=True
        )


def streamed(bench: Bench) -> None:
    work, signer = bench.shards(SHARDS), boto3.client("s3")
    keys = [{"Bucket": BUCKET, "Key": f"tars-{SHARDS}/{number:05}.tar"} for number in range(SHARDS)]
    work.data.write_text(json.dumps([signer.generate_presigned_url("get_object", key, 86_400) for key in keys]))
    entries = {"trainer": (product, work)}
    for name, own in (("webdataset", work), ("LitData", replace(work, url=for_litdata(bench)))):
        # A short trial would hide what more workers cost at the start.
        entries |= bench.with_best_workers([name], own, own, "first_rate")
    ours, *peers = speed.table("Input-bound, streamed, first epoch", bench.race(entries), "first_rate").values()
    bench.judge("Streamed, against the faster peer", ours / max(peers), 1.3)


def local(bench: Bench) -> None:
    work = Work("glance", bench.photos(EPOCH), 224, 64, EPOCH, EPOCH)
    entries = bench.with_best_workers(["plain", "timm", "DALI"], work, replace(work, steps=32, mark_every=8))
    runs = bench.race({"trainer": (product, work), **entries})
    rates = speed.table("Input-bound, local JPEGs, first epoch", runs, "first_rate")
    bench.judge("Local, against ImageFolder and timm", rates["trainer"] / max(rates["plain"], rates["timm"]), 2)
    bench.judge("Local, against DALI", rates["trainer"] / rates["DALI"], 1.3)


def start(bench: Bench) -> None:
    works = {"100,000 local photos": Work("glance", bench.linked_photos(100_000), 224, 64, 1, 1)}
    works["1,000 remote shards"] = replace(bench.shards(1000), steps=1, mark_every=1)
    # With the defaults: a hold-out, and a mean that is measured.
    usual = "data.holdout=0.1", "data.mean=auto", "data.std=auto", "train.steps=1000"
    cases = {
        name: partial(speed.first_step, work, "contenders.work:Glance", True, *usual) for name, work in works.items()
    }
    validated = *usual, f"data.val={bench.shards(10).url}"
    cases["the same shards with data.val"] = partial(
        speed.first_step, works["1,000 remote shards"], "contenders.work:Glance", True, *validated
    )
    speed.time_starts(bench, cases)


def memory(bench: Bench) -> None:
    limit, found = bench.bytes_of(SHARDS) // 10, {}
    for shards in (SHARDS, SHARDS // 10):
        largest, done = [0], threading.Event()
        watcher = threading.Thread(target=_watch, args=(bench.scratch, largest, done))
        watcher.start()
        work = replace(bench.shards(shards), steps=EPOCH, mark_every=EPOCH)
        found[shards] = run(
            partial(product, overrides=(f"data.cache_mb={limit / 2**20}",)), work, bench.scratch
        ).private_bytes
        done.set()
        watcher.join()
        print(f"\n{shards} shards: private memory {found[shards] / 1e6:,.0f} MB")
        bench.judge(f"{shards} shards, the cache against its limit", largest[0] / limit, 1, at_most=True)
    bench.judge("Memory, against a tenth of the set", found[SHARDS] / found[SHARDS // 10], 1.1, at_most=True)


def _watch(scratch: Path, largest: list[int], done: threading.Event) -> None:
    while not done.wait(0.02):
        with suppress(OSError):
            sizes = {
                (status := path.stat()).st_ino: status.st_size for path in list(scratch.glob("*/cache/shards/*/*"))
            }
            largest[0] = max(largest[0], sum(sizes.values()))


def two_nodes(bench: Bench) -> None:
    """Two processes in folders of their own, which makes them two nodes with a cache each."""
    work = bench.shards(SHARDS)
    size = bench.bytes_of(SHARDS)
    config = settings(work) | {"model.name": "contenders.work:Glance", "data.cache_mb": size / 10 / 2**20}
    (path := bench.scratch / "nodes.yaml").write_text(json.dumps(config))
    meeting = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "18500", "GLOO_SOCKET_IFNAME": "lo", "WORLD_SIZE": "2"}
    bench.relay.take_bytes()
    nodes = [
        subprocess.Popen(
            [sys.executable, "-m", "trainer", "train", path],
            cwd=tempfile.mkdtemp(dir=bench.scratch),
            env=os.environ
            | meeting
            | {"RANK": str(rank), "LOCAL_RANK": "0", "LOCAL_WORLD_SIZE": "1", "OMP_NUM_THREADS": "1"},
            stdout=subprocess.DEVNULL,
        )
        for rank in range(2)
    ]
    if any([node.wait() for node in nodes]):  # noqa: C419 (both are waited for)
        sys.exit("The two nodes failed.")
    bench.judge("Two nodes, the bytes fetched against the set", bench.relay.take_bytes() / size, 1.3, at_most=True)


PARTS = {part.__name__: part for part in (local, transport, streamed, memory, two_nodes, start)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path)
    parser.add_argument("--only", default=",".join(PARTS), help="some of %(default)s")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--folder", type=Path, help="for the copies and the caches, which take 12 GB")
    asked = parser.parse_args()
    photos = (path for path in sorted(asked.photos.rglob("*")) if path.suffix.lower() in (".jpg", ".jpeg"))
    originals = [path.resolve() for path in photos if (size := Image.open(path).size)[0] * size[1] > LEAST_PIXELS]
    if not originals or "TRAINER_TEST_S3_PORT" not in os.environ:
        parser.error("give a folder with JPEG photos, and start this through .ci/with-s3-server")
    relay = DelayingRelay(port := int(os.environ["TRAINER_TEST_S3_PORT"]), DELAY)
    os.environ.update(AWS_ACCESS_KEY_ID="testing", AWS_SECRET_ACCESS_KEY="testing", AWS_DEFAULT_REGION="us-east-1")
    os.environ.update(AWS_ENDPOINT_URL=relay.url, AWS_EC2_METADATA_DISABLED="true")
    speed.prepare_environment()
    (s3 := boto3.client("s3", endpoint_url=f"http://127.0.0.1:{port}")).create_bucket(Bucket=BUCKET)
    with tempfile.TemporaryDirectory(dir=asked.folder) as scratch, chdir(scratch):
        bench = Bench(Path(), originals, Path.cwd(), asked.rounds, 1, relay=relay, s3=s3)
        for name in asked.only.split(","):
            PARTS[name](bench)
    print("\n| Work | Ratio | Target | |\n|---|---|---|---|", *bench.verdicts, sep="\n")


if __name__ == "__main__":
    main()
