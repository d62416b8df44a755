/* main.c - lorad: reads the options, then serves or prints the plan. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#include "app/options/completion.h"
#include "app/options/options.h"
#include "app/options/slips.h"
#include "app/plan_command.h"
#include "app/serve.h"
#include "base/log.h"
#include "base/os/environment.h"
#include "base/release.h"

enum exit_status {
    EXIT_DONE,
    EXIT_FAILED,
    EXIT_USAGE,
};

static void hide_secret(char **arguments, const char *secret)
{
    for (; secret && *secret && *arguments; arguments++) {
        char *equals = **arguments == '-' ? strchr(*arguments, '=') : NULL;
        char *value = equals ? equals + 1 : *arguments;
        if (strcmp(value, secret) == 0)
            memset(value, '*', strlen(value));
    }
}

/* Every user of the machine can read a command line. The options have their own copies. */
static void hide_secrets(char **arguments, const struct options *options)
{
    for (size_t i = 0; i < options->api_keys.count; i++)
        hide_secret(arguments, options->api_keys.items[i]);
    hide_secret(arguments, options->admin_key);
    hide_secret(arguments, options->metrics_key);
    hide_secret(arguments, getenv("HF_TOKEN")); /* where --hf-token puts it */
}

static enum exit_status run(const struct options *options)
{
    struct error err;
    if (options->help) {
        options_print_help(stdout);
        return EXIT_DONE;
    }
    if (options->version) {
        puts("lorad " LORAD_VERSION);
        return EXIT_DONE;
    }
    log_set_level(options->log_level);
    for (size_t i = 0; i < options->notices.count; i++)
        log_warning("%s", options->notices.items[i]);
    warn_of_misspelt_variables();
    if ((options->command == COMMAND_PLAN ? plan_command_run : serve)(options, &err))
        return EXIT_DONE;
    log_error("%s", err.message);
    return EXIT_FAILED;
}

int main(int argc, char **argv)
{
    /* Adapters may be private, in a backup or the hub's cache as much as in the state folder. */
    umask(S_IRWXG | S_IRWXO);
    environment_drop_line_ends();
    if (argc > 2 && strcmp(argv[1], "--complete") == 0) {
        options_complete(argv + 2, argc - 2);
        return EXIT_DONE;
    }
    struct options options;
    struct error err;
    enum exit_status status = EXIT_USAGE;
    if (options_parse(argv + (argc > 0), &options, &err)) {
        hide_secrets(argv, &options);
        status = run(&options);
    } else {
        fprintf(stderr, "lorad: %s\n`lorad --help` lists the options.\n", err.message);
    }
    options_free(&options);
    return status;
}
