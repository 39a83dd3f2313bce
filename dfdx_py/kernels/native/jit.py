"""From LLVM's text to machine code in this process."""

import os
import threading
from typing import Any

from dfdx_py.kernels.memo import memoize
from dfdx_py.kernels.native.host import host
from dfdx_py.kernels.native.interrupts import uninterrupted

_lock = threading.Lock()
if hasattr(os, "register_at_fork"):
    # A child must not inherit a compiler that another thread was in the middle of using.
    os.register_at_fork(
        before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
    )


@memoize()
def _compiler() -> tuple[Any, Any]:
    import llvmlite.binding as llvm

    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    target = llvm.Target.from_triple(llvm.get_process_triple())
    machine = target.create_target_machine(host().cpu, host().features, opt=2, jit=True)
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), machine)
    return machine, engine


def compile_function(name: str, text: str) -> int:
    return uninterrupted(_compile, name, text)


def _compile(name: str, text: str) -> int:
    import llvmlite.binding as llvm

    with _lock:
        machine, engine = _compiler()
        module = llvm.parse_assembly(text)
        module.triple, module.data_layout = machine.triple, str(machine.target_data)
        module.verify()
        # Kernels are vectorised and unrolled as written, so a few cheap passes are all they need.
        passes = llvm.create_new_module_pass_manager()
        passes.add_sroa_pass()
        passes.add_instruction_combine_pass()
        passes.add_simplify_cfg_pass()
        passes.add_loop_rotate_pass()
        passes.run(module, llvm.create_pass_builder(machine, llvm.PipelineTuningOptions()))
        engine.add_object_file(llvm.ObjectFileRef.from_data(machine.emit_object(module)))
        engine.finalize_object()
        return int(engine.get_function_address(name))
