"""Turns a kernel's source into an object file that runs without Numba."""

import importlib
import inspect

import llvmlite.binding as llvm
import numba

from keras_llm.backends.cpu.layout import ENTRY, MULTIPLIED
from keras_llm.backends.cpu.target import target


def compile_kernel(name: str) -> bytes:
    """`name` is `module.function`, or `module.function.format` for one that makes a kernel."""
    module_name, function_name, *format = name.split(".")
    kernels = importlib.import_module(f"{__package__}.kernels.{module_name}")
    function = getattr(kernels, function_name)
    if format:
        function = function(
            format[0] if function_name in ("attend", "add") else MULTIPLIED[format[0]]
        )
    signature = inspect.signature(function, eval_str=True)
    result = numba.int64 if signature.return_annotation is int else numba.void
    arguments = [numba.int64] * len(signature.parameters)
    compiled = numba.cfunc(result(*arguments), error_model="numpy")(function)

    module = llvm.parse_assembly(compiled.inspect_llvm())
    for defined in (*module.functions, *module.global_variables):
        if defined.name == compiled.native_name:
            defined.name = ENTRY
        elif not defined.is_declaration:
            defined.linkage = "internal"
    # With only the entry left, LLVM sees that nothing raises, and drops the calls into Python.
    machine = target().machine()
    if hasattr(llvm, "create_module_pass_manager"):  # Numba 0.60 and 0.61
        older = llvm.create_module_pass_manager()
        older.add_ipsccp_pass()
        older.add_cfg_simplification_pass()
        older.add_global_dce_pass()
        older.run(module)
        return machine.emit_object(module)
    passes = llvm.create_new_module_pass_manager()
    passes.add_ipsccp_pass()
    passes.add_simplify_cfg_pass()
    passes.add_global_dead_code_eliminate_pass()
    passes.run(module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options()))
    return machine.emit_object(module)
