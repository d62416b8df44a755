#include "base/os/environment.h"

#include <stdbool.h>
#include <string.h>
#include <unistd.h>

#include "base/memory.h"

static bool is_ours(const char *entry)
{
    static const char *const prefixes[] = {"LORAD_", "VLLM_", "HF_", "HUGGING", "AWS_", "S3_"};
    for (size_t i = 0; i < COUNT_OF(prefixes); i++)
        if (strncmp(entry, prefixes[i], strlen(prefixes[i])) == 0)
            return true;
    return false;
}

/* In place, as the strings that a process starts with are its own. */
void environment_drop_line_ends(void)
{
    for (char **entry = environ; *entry; entry++) {
        if (!is_ours(*entry))
            continue;
        for (char *last = *entry + strlen(*entry) - 1; *last == '\r' || *last == '\n'; last--)
            *last = '\0';
    }
}
