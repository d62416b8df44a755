#pragma once
#include <stdint.h>
#include <stdlib.h>
inline uint32_t tune(const char *name, uint32_t otherwise) { const char *v = getenv(name); return v ? atoi(v) : otherwise; }
