// With dependent launch a kernel starts while the one ahead still runs. By the PTX manual, what that kernel wrote,
// or any before it that was launched the same way, is visible only after the wait. Until then a kernel may touch
// nothing but a prepack. That is safe because `separate` (convert/prepack.cu) always comes between a prepack's
// writer and its readers. It is launched the ordinary way, so it starts once all earlier work is complete and visible.
//
// A mapped product lets the next kernel start only after its own wait. So a later product finds their mapping settled.
#pragma once

inline void let_next_kernel_start() {
#if QL_ARCH >= 90
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}
inline void wait_for_previous_kernel() {
#if QL_ARCH >= 90
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}
