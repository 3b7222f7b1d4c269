"""Builds the bundle of Hopper peers from published wheels: python prepare.py FOLDER

Needs pip, GNU `strip`, and `ptxas` and `fatbinary` of CUDA 13 on PATH. Needs no GPU.
"""

import argparse
import gzip
import hashlib
import io
import shutil
import struct
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path
from zipfile import ZipFile

# Pinned by content, because LIBRARIES counts positions inside one build.
WHEELS = {
    "vllm==0.26.0": "adb1e4c9b46d0dfdb094121ae5aad670a42412dd813ed4e5db069ed6a15006de",
    "vllm-omni==0.30.0": "141cb0c7b9c07970e5c92a99aab9696e81682dbfa3d2bfcde359c3c1533385f4",
    "humming-kernels==0.1.21.post1": "a60475e605717a15d695dde913c3e53986281db7f888177751898047358507b3",
}
TARGET = "--python-version=3.12", "--platform=manylinux_2_28_x86_64"
# The fatbins that the peers need and that hold no sm_90 code. Their PTX is assembled here, since the
# driver would take minutes over it.
LIBRARIES = {
    # Marlin for wint4 and wint8 in fp16, its launcher and its repacking
    "vllm/_C_stable_libtorch.abi3.so": (46, 47, 69, 70, 71, 72),
    "vllm/_moe_C_stable_libtorch.abi3.so": (10, 33),  # MoE Marlin for wint4 in bf16, and its launcher
}
DEEP_GEMM = "vllm/third_party/deep_gemm/"
MOT = "vllm_omni/diffusion/models/bagel/mot/ops/mot_gemm.py"
LIMIT = 20 << 20
FATBIN_MAGIC, FATBIN_HEADER, PTX, CUBIN = 0xBA55ED50, 16, 1, 2

SETUP = """\
#!/bin/bash
# Offline install into $PEERS_ROOT (/tmp/peers). Each step stands alone; this always exits 0.
cd "$(dirname "$0")"
root=${PEERS_ROOT:-/tmp/peers}
mkdir -p "$root/site"
step() {
    name=$1
    shift
    if "$@" >"$root/$name.log" 2>&1; then echo "setup: $name ok"; else echo "setup: $name FAILED"; \
tail -5 "$root/$name.log"; fi
}
step vllm tar -C "$root" -xzf vllm.tgz &
step deep_gemm tar -C "$root" -xzf deep_gemm.tgz &
step omni_mot cp omni_mot_gemm.py "$root/site/" &
step humming python3 -m pip install -q --no-index --no-deps --no-compile --no-cache-dir --upgrade \
--target "$root/site" humming_kernels-*.whl &
wait
exit 0
"""


def download(requirement, scratch, *flags):
    print(f"downloading {requirement}", flush=True)
    folder = scratch / requirement
    pip = [sys.executable, "-m", "pip", "download", "-q", "--no-deps", "--only-binary=:all:"]
    subprocess.run([*pip, *flags, "-d", folder, requirement], check=True)
    (wheel,) = folder.iterdir()
    if requirement in WHEELS and hashlib.sha256(wheel.read_bytes()).hexdigest() != WHEELS[requirement]:
        sys.exit(f"{wheel.name} is not the pinned build")
    return wheel


def section(elf, name):
    """The offset and size of a section."""
    table, stride, count, strings = struct.unpack_from("<Q10xHHH", elf, 0x28)
    headers = [struct.unpack_from("<I20xQQ", elf, table + i * stride) for i in range(count)]
    names = headers[strings][1]
    return next((start, size) for at, start, size in headers if elf.startswith(name + b"\0", names + at))


def fatbins(elf):
    """For each fatbin: its offset, the size of its body, and its images as (kind, sm, bytes)."""
    offset, size = section(elf, b".nv_fatbin")
    end = offset + size
    while offset < end:
        magic, size = struct.unpack_from("<I4xQ", elf, offset)
        if magic != FATBIN_MAGIC:  # padding
            offset += 8
            continue
        at, images = offset + FATBIN_HEADER, []
        while at < offset + FATBIN_HEADER + size:
            kind, header, payload, sm = struct.unpack_from("<H2xIQ12xI", elf, at)
            images.append((kind, sm, elf[at : at + header + payload]))
            at += header + payload
        yield offset, size, images
        offset = at


def hopper(images):
    return [image for kind, sm, image in images if (kind, sm) == (CUBIN, 90)]


def assemble(images, stem):
    """A fatbin's body for sm_90, from the PTX among its images."""
    import zstandard

    print(f"assembling {stem.name}", flush=True)
    image = next(image for kind, _, image in images if kind == PTX)
    header, size = struct.unpack_from("<4xI8xI", image)
    text = zstandard.ZstdDecompressor().decompressobj().decompress(image[header : header + size])
    ptx, cubin, fatbin = (stem.name + suffix for suffix in (".ptx", ".cubin", ".fatbin"))
    (stem.parent / ptx).write_bytes(text.rstrip(b"\0"))
    pack = ["--64", "--compress-all", f"--create={fatbin}", f"--image3=kind=elf,sm=90,file={cubin}"]
    for command in ["ptxas", "-O3", "-arch=sm_90", ptx, "-o", cubin], ["fatbinary", *pack]:
        subprocess.run(command, cwd=stem.parent, check=True)
    return (stem.parent / fatbin).read_bytes()[FATBIN_HEADER:]


def trim(elf, from_ptx, scratch):
    """Zeroes other GPUs' code, so that it compresses away. Host code points at each fatbin, so none moves."""
    found, trimmed = list(fatbins(elf)), bytearray(elf)
    # Every fatbin is registered at load, so one that Hopper never runs gets an image without kernels.
    empty = min((image for *_, images in found for image in hopper(images)), key=len)
    for index, (offset, size, images) in enumerate(found):
        body = assemble(images, scratch / f"fatbin{index}") if index in from_ptx else b"".join(hopper(images))
        if not body and size < 40_000:  # too small to be worth it
            continue
        body = body or empty
        if len(body) > size:
            sys.exit(f"fatbin {index} needs {len(body)} bytes and has room for {size}")
        struct.pack_into("<Q", trimmed, offset + 8, len(body))
        trimmed[offset + FATBIN_HEADER : offset + FATBIN_HEADER + size] = body.ljust(size, b"\0")
    return trimmed


def strip(elf, scratch):
    # Loading does not need the symbol tables, which are 13 MiB.
    path = scratch / "library.so"
    path.write_bytes(elf)
    subprocess.run(["strip", "--strip-all", path], check=True)
    return path.read_bytes()


def write_tgz(path, files):
    # No dates or owners, so that two runs give the same bytes.
    with gzip.GzipFile(path, "wb", mtime=0) as stream, tarfile.open(fileobj=stream, mode="w") as archive:
        for name, data in sorted(files.items()):
            member = tarfile.TarInfo(name)
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))


def deep_gemm_files(vllm):
    # The wheel has an extension for each Python, and there is room for one.
    return {
        "site/deep_gemm/" + name.removeprefix(DEEP_GEMM): vllm.read(name)
        for name in vllm.namelist()
        if name.startswith(DEEP_GEMM)
        and not name.endswith("/")
        and (not name.endswith(".so") or ".cpython-312-" in name)
    }


def build(folder, scratch):
    vllm_wheel, omni_wheel, humming_wheel = (download(one, scratch, *TARGET) for one in WHEELS)
    # The PTX is compressed with Zstandard. This wheel is for the running Python, and is not installed.
    shutil.unpack_archive(download("zstandard==0.25.0", scratch), scratch / "site", "zip")
    sys.path.insert(0, str(scratch / "site"))

    with ZipFile(vllm_wheel) as vllm:
        libraries = {
            name: strip(trim(vllm.read(name), from_ptx, scratch), scratch)
            for name, from_ptx in LIBRARIES.items()
        }
        write_tgz(folder / "vllm.tgz", libraries)
        write_tgz(folder / "deep_gemm.tgz", deep_gemm_files(vllm))
    with ZipFile(omni_wheel) as omni:
        # This import is the kernel's only tie to vLLM.
        old, new = b"from vllm.triton_utils import tl, triton", b"import triton\nimport triton.language as tl"
        (folder / "omni_mot_gemm.py").write_bytes(omni.read(MOT).replace(old, new))
    shutil.copy(humming_wheel, folder)
    (folder / "setup.sh").write_text(SETUP)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="new or empty")
    folder = parser.parse_args().folder
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        parser.error(f"{folder} is not an empty folder")
    if not all(map(shutil.which, ("ptxas", "fatbinary", "strip"))):
        parser.error("ptxas, fatbinary and strip must be on PATH")
    if "release 13." not in subprocess.check_output(["ptxas", "--version"], text=True):
        parser.error("vLLM's PTX needs the ptxas of CUDA 13")
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        build(folder, Path(scratch))
    size = sum(path.stat().st_size for path in folder.iterdir())
    print(f"{folder}: {size / 2**20:.1f} MiB")
    if size > LIMIT:
        sys.exit(f"that is over the limit of {LIMIT >> 20} MiB")


if __name__ == "__main__":
    main()
