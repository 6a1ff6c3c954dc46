"""The processor to compile for: this one, or the one that NUMBA_CPU_NAME names."""

import contextlib
import ctypes
import functools
import os
import sys
from dataclasses import dataclass

import llvmlite.binding as llvm

# A processor's name implies its features. The instructions chosen for this code reveal them.
_PROBE = """
declare i32 @llvm.vector.reduce.add.v16i32(<16 x i32>)
define <32 x i16> @widest(<32 x i16> %a, <32 x i16> %b) {
  %sum = add <32 x i16> %a, %b
  ret <32 x i16> %sum
}
define i32 @dot(<16 x i8> %a, <16 x i8> %b) {
  %x = sext <16 x i8> %a to <16 x i32>
  %y = sext <16 x i8> %b to <16 x i32>
  %products = mul <16 x i32> %x, %y
  %sum = call i32 @llvm.vector.reduce.add.v16i32(<16 x i32> %products)
  ret i32 %sum
}
"""


@dataclass(frozen=True)
class Target:
    triple: str
    name: str
    features: str

    def machine(self) -> llvm.TargetMachine:
        if self.triple == llvm.get_process_triple():  # the others would take 8 MB
            llvm.initialize_native_target()
            llvm.initialize_native_asmprinter()
        else:
            llvm.initialize_all_targets()
            llvm.initialize_all_asmprinters()
        llvm.initialize_native_asmparser()
        return llvm.Target.from_triple(self.triple).create_target_machine(
            self.name, self.features, opt=3, jit=True
        )

    @functools.cached_property
    def _probed(self) -> str:
        return self.machine().emit_assembly(llvm.parse_assembly(_PROBE))

    @property
    def lanes(self) -> int:
        """The 32-bit numbers in a vector: 16 with AVX-512, 8 with AVX2, and else 4."""
        widest = self._probed.partition("dot:")[0]
        return 16 if "zmm" in widest else 8 if "vpaddw\t%ymm" in widest else 4

    @property
    def is_arm(self) -> bool:
        return self.triple.startswith(("aarch64", "arm64"))

    @property
    def is_intel(self) -> bool:
        """Of those with AVX2."""
        return self.lanes > 4 and not self.name.startswith(("znver", "bdver"))

    @property
    def is_wide_zen(self) -> bool:
        """AMD's, with AVX-512."""
        return self.lanes == 16 and not self.is_intel

    @property
    def registers(self) -> int:
        return 32 if self.is_arm or self.lanes == 16 else 16

    @property
    def has_vnni(self) -> bool:
        return {16: "+avx512vnni", 8: "+avxvnni"}.get(self.lanes) in self.features.split(",")

    @property
    def has_bfloat16_dot(self) -> bool:
        """Intel's have the instruction too, but it is no quicker there than float32's."""
        return self.is_wide_zen and "+avx512bf16" in self.features.split(",")

    @functools.cached_property
    def has_amx(self) -> bool:
        return "+amx-bf16" in self.features.split(",") and _allow_amx()

    @property
    def has_sdot(self) -> bool:
        return self.is_arm and "sdot" in self._probed

    @property
    def converts_float16(self) -> bool:
        return self.is_arm or self.lanes > 4


def _allow_amx() -> bool:
    """Linux lets a process use the tiles once it has asked: arch_prctl(ARCH_REQ_XCOMP_PERM)."""
    arguments = map(ctypes.c_long, (158, 0x1023, 18))
    return sys.platform == "linux" and ctypes.CDLL(None).syscall(*arguments) == 0


@functools.cache
def target() -> Target:
    name, features = os.environ.get("NUMBA_CPU_NAME"), os.environ.get("NUMBA_CPU_FEATURES")
    triple, host = llvm.get_process_triple(), llvm.get_host_cpu_name()
    # Here Numba turns AVX off, and would abort on wider code. "nocona" is a virtual machine's name.
    if features is None and (host == "nocona" or os.environ.get("NUMBA_ENABLE_AVX") == "0"):
        return Target(triple, "generic", "")
    if features is None:
        features = ""
        with contextlib.suppress(RuntimeError):  # on a Mac, LLVM may know only the name
            features = "" if name else llvm.get_host_cpu_features().flatten()
    return Target(triple, name or host, features)
