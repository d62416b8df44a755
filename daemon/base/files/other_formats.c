#include "base/files/other_formats.h"

#include <fnmatch.h>
#include <stddef.h>

const struct other_format other_formats[] = {
    {"*adapters.safetensors", MLX_ADVICE},
    {"*adapters.npz", MLX_ADVICE},
    {"*.gguf", "it is GGUF, llama.cpp's format: give the PEFT folder that it was converted from"},
    {0},
};

const char *other_format_advice(const char *name)
{
    const struct other_format *format = other_formats;
    while (format->pattern && fnmatch(format->pattern, name, 0) != 0)
        format++;
    return format->advice;
}
