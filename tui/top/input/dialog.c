#include "tui/top/input/dialog.h"

#include <stdarg.h>
#include <stdlib.h>

#include "base/memory.h"
#include "tui/cli/command.h"

struct action *action_new(const char *path, json_t *arguments, const char *doing, const char *done,
                          const char *what)
{
    struct action *action = xcalloc(1, sizeof *action);
    action->path = path;
    action->arguments = arguments;
    action->doing = xasprintf("%s %s", doing, what);
    action->done = xasprintf("%s %s", done, what);
    return action;
}

void action_free(struct action *action)
{
    if (!action)
        return;
    json_decref(action->arguments);
    json_decref(action->form);
    free(action->source);
    free(action->doing);
    free(action->done);
    free(action);
}

void dialog_open(struct dialog *dialog, enum dialog_kind kind, json_t *target)
{
    dialog_close(dialog);
    *dialog = (struct dialog){.kind = kind, .target = target, .lines = json_array()};
}

void dialog_close(struct dialog *dialog)
{
    json_decref(dialog->target);
    json_decref(dialog->lines);
    free(dialog->title);
    action_free(dialog->action);
    for (size_t i = 0; i < COUNT_OF(dialog->fields); i++)
        buffer_free(&dialog->fields[i]);
    *dialog = (struct dialog){0};
}

void dialog_say(struct dialog *dialog, const char *format, ...)
{
    va_list values;
    va_start(values, format);
    json_array_append_new(dialog->lines, json_vsprintf(format, values));
    va_end(values);
}

bool dialog_awaits_consent(const struct dialog *dialog)
{
    return dialog->kind >= DIALOG_CONFIRM;
}

bool dialog_fraction(const struct dialog *dialog, double *out)
{
    return dialog->kind == DIALOG_FRACTION && parse_number(buffer_text(dialog->fields), out) &&
           *out >= 0 && *out <= 1;
}
