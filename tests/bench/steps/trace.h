/* trace.h - what a program may call when trace.so is preloaded. */
#pragma once

/* Prints the kernels since the last call as the mean of that many steps. With 0 it forgets them. */
__attribute__((weak)) void trace_report(unsigned steps);
