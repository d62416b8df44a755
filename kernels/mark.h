/* mark.h - TEMPORARY: timestamps in the shared file that $MARKS names. */
#pragma once
#include <fcntl.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>

static inline void mark(const char *name, int64_t value)
{
    static int64_t *marks;
    static int tried;
    if (!tried) {
        tried = 1;
        if (getenv("MARKS"))
            marks = (int64_t *)mmap(NULL, 1 << 25, PROT_READ | PROT_WRITE,
                                    MAP_SHARED | MAP_POPULATE, open(getenv("MARKS"), O_RDWR), 0);
    }
    if (!marks)
        return;
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    int64_t *own = marks + 4 * (1 + __atomic_fetch_add(marks, 1, __ATOMIC_RELAXED) % 1000000);
    own[0] = now.tv_sec * 1000000000 + now.tv_nsec;
    own[1] = value;
    memcpy(own + 2, name, strnlen(name, 16));
}
