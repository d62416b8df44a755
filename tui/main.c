/* main.c - loractl: reads the command line, runs one command, and turns its error into a status. */
#include <stdio.h>
#include <string.h>

#include "base/os/environment.h"
#include "base/release.h"
#include "tui/cli/command.h"
#include "tui/cli/complete.h"
#include "tui/cli/output.h"

enum exit_status {
    EXIT_DONE,
    EXIT_FAILED,
    EXIT_USAGE,
    EXIT_NO_DAEMON,
};

static bool run(struct invocation *invocation, struct error *err)
{
    if (invocation->options[OPTION_HELP]) {
        print_help(invocation->command);
        return true;
    }
    if (invocation->options[OPTION_VERSION]) {
        puts("loractl " LORAD_VERSION);
        return true;
    }
    invocation->client = client_open(&invocation->address);
    bool ok = invocation->command->run(invocation, err);
    client_close(invocation->client);
    return ok;
}

static enum exit_status report(const struct invocation *invocation, const struct error *err)
{
    print_notice("%s", err->message);
    if (!invocation->misused)
        return err->code == ERR_NETWORK ? EXIT_NO_DAEMON : EXIT_FAILED;
    if (invocation->command)
        fprintf(stderr, "`loractl %s --help` has examples.\n", invocation->command->name);
    else
        fputs("`loractl --help` lists the commands.\n", stderr);
    return EXIT_USAGE;
}

int main(int argc, char **argv)
{
    environment_drop_line_ends();
    if (argc > 2 && strcmp(argv[1], "--complete") == 0) {
        complete_command_line(argv + 2, argc - 2);
        return EXIT_DONE;
    }
    struct invocation invocation;
    struct error err;
    bool ok = invocation_parse(argv + (argc > 0), &invocation, &err) && run(&invocation, &err) &&
              ((fflush(stdout) == 0 && !ferror(stdout)) || fail_errno(&err, "write the output"));
    enum exit_status status = ok ? EXIT_DONE : report(&invocation, &err);
    invocation_free(&invocation);
    return status;
}
