/* other_formats.h - adapters that are not PEFT's, which lorad and loractl recognise only to say so.
 */
#pragma once

#define MLX_ADVICE                                                                           \
    "it is an MLX adapter, whose tensors and settings are not PEFT's: convert it to PEFT's " \
    "format, or merge it with `mlx_lm.fuse` and serve that model"

struct other_format {
    const char *pattern; /* of its file's name, for fnmatch; it starts with a star */
    const char *advice;
};

/* Ends with a NULL pattern. */
extern const struct other_format other_formats[];

/* NULL unless the file's name is that of another format. */
const char *other_format_advice(const char *name);
