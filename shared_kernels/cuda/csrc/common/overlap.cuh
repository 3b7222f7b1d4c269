// With dependent launch a kernel starts while the one ahead still runs. Until it has waited,
// it may touch nothing but prepacked weights.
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
