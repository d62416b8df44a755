#include "tui/cli/command.h"

#include <signal.h>
#include <unistd.h>

#include "tui/cli/output.h"

const char *operand(const struct invocation *invocation, size_t index)
{
    return index < invocation->operand_count ? invocation->operands[index] : NULL;
}

json_t *arguments_of(const struct invocation *invocation, const char *key, const char *text)
{
    json_t *arguments = json_object();
    if (text)
        json_object_set_new(arguments, key, json_text(text));
    for (enum option option = 0; option < OPTION_COUNT; option++)
        if (invocation->options[option] && option_rows[option].key)
            json_object_set(arguments, option_rows[option].key, invocation->options[option]);
    return arguments;
}

json_t *operands_json(const struct invocation *invocation, size_t first)
{
    json_t *array = json_array();
    for (size_t i = first; i < invocation->operand_count; i++)
        json_array_append_new(array, json_text(invocation->operands[i]));
    return array;
}

bool present_member(const struct invocation *invocation, json_t *reply, const char *key,
                    void (*print)(const json_t *member))
{
    if (!reply)
        return false;
    const json_t *shown = key ? json_object_get(reply, key) : reply;
    if (invocation->options[OPTION_JSON])
        print_json(shown, isatty(STDOUT_FILENO));
    else
        print(shown);
    json_decref(reply);
    return true;
}

bool present(const struct invocation *invocation, json_t *reply, void (*print)(const json_t *reply))
{
    return present_member(invocation, reply, NULL, print);
}

static atomic_bool interrupted;

static void on_interrupt(int number)
{
    (void)number;
    interrupted = true;
}

const atomic_bool *catch_interrupt(void)
{
    interrupted = false;
    sigaction(SIGINT, &(struct sigaction){.sa_handler = on_interrupt, .sa_flags = SA_RESETHAND},
              NULL);
    return &interrupted;
}
