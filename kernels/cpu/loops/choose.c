/* choose.c - which table of inner loops the CPU back end runs. */
#include <stdlib.h>
#include <string.h>

#include "kernels/cpu/device.h"

/* Unless one is asked for, the first that the processor has is taken. */
static const struct {
    const char *name;
    const struct loops *(*table)(void);
} sets[] = {
    {"amx", loops_amx},
    {"avx512", loops_avx512},
    {"avx2", loops_avx2},
    {"portable", loops_portable},
};

const struct loops *loops_choose(void)
{
    const char *wanted = getenv("LORAD_CPU_ISA");
    bool any = !wanted || !*wanted;
    for (size_t i = 0; i < sizeof sets / sizeof *sets; i++) {
        if (!any && strcmp(wanted, sets[i].name) != 0)
            continue;
        const struct loops *loops = sets[i].table();
        if (loops)
            return loops;
        if (!any) {
            cpu_fail("LORAD_CPU_ISA is \"%s\", which this machine lacks; leave it unset", wanted);
            return NULL;
        }
    }
    cpu_fail("LORAD_CPU_ISA is \"%.40s\"; set it to amx, avx512, avx2 or portable, or "
             "leave it unset",
             wanted);
    return NULL;
}
