#include "engine/workers/process.h"

#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <spawn.h>
#include <stdio.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include "protocol/protocol.h"

#define DESCRIPTOR_COUNT (WORKER_EXCHANGE - WORKER_STEP_SOCKET + 1)

static void close_if_open(int *descriptor)
{
    if (*descriptor >= 0)
        close(*descriptor);
    *descriptor = -1;
}

/* Returns an errno value. */
static int spawn(pid_t *pid, const char *path, const int descriptors[DESCRIPTOR_COUNT])
{
    int failure = 0;
    posix_spawn_file_actions_t actions;
    posix_spawn_file_actions_init(&actions);

    /* Copies above the target numbers, so that placing one overwrites no other. */
    int raised[DESCRIPTOR_COUNT];
    for (int i = 0; i < DESCRIPTOR_COUNT; i++) {
        raised[i] = fcntl(descriptors[i], F_DUPFD_CLOEXEC, WORKER_EXCHANGE + 1);
        if (raised[i] < 0)
            failure = errno;
        else
            posix_spawn_file_actions_adddup2(&actions, raised[i], WORKER_STEP_SOCKET + i);
    }
    posix_spawn_file_actions_addopen(&actions, STDIN_FILENO, "/dev/null", O_RDONLY, 0);

    /* Outside the terminal's foreground group, writing a log line could otherwise stop it. */
    sigset_t blocked;
    sigemptyset(&blocked);
    sigaddset(&blocked, SIGTTOU);
    /* lorad ignores these, and they may be sent to all processes of its service. */
    sigaddset(&blocked, SIGHUP);
    sigaddset(&blocked, SIGUSR1);
    sigaddset(&blocked, SIGUSR2);
    posix_spawnattr_t attributes;
    posix_spawnattr_init(&attributes);
    posix_spawnattr_setsigmask(&attributes, &blocked);
    posix_spawnattr_setpgroup(&attributes, 0);
    posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETPGROUP | POSIX_SPAWN_SETSIGMASK);

    char *arguments[] = {(char *)path, "--serve", NULL};
    if (!failure)
        failure = posix_spawn(pid, path, &actions, &attributes, arguments, environ);

    posix_spawnattr_destroy(&attributes);
    posix_spawn_file_actions_destroy(&actions);
    for (int i = 0; i < DESCRIPTOR_COUNT; i++)
        close_if_open(&raised[i]);
    return failure;
}

bool worker_process_spawn(struct worker_process *process, const char *path,
                          struct worker_memory memory, struct error *err)
{
    int step[2] = {-1, -1};
    int copy[2] = {-1, -1};
    pid_t pid = 0;
    bool paired = socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, step) == 0 &&
                  socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, copy) == 0;
    int descriptors[] = {step[1], copy[1], memory.step, memory.host_cache, memory.exchange};
    int failure = paired ? spawn(&pid, path, descriptors) : errno;
    close_if_open(&step[1]);
    close_if_open(&copy[1]);
    if (failure) {
        close_if_open(&step[0]);
        close_if_open(&copy[0]);
        errno = failure;
        return fail_errno(err, "start %s", path);
    }
    *process = (struct worker_process){.pid = pid, .step_socket = step[0], .copy_socket = copy[0]};
    return true;
}

void worker_process_hang_up(struct worker_process *process)
{
    close_if_open(&process->step_socket);
    close_if_open(&process->copy_socket);
}

void worker_process_kill(struct worker_process *process)
{
    if (process->pid)
        kill(process->pid, SIGKILL);
    worker_process_hang_up(process);
}

bool worker_process_reap(struct worker_process *process, struct worker_exit *out)
{
    int status = 0;
    pid_t reaped = process->pid ? waitpid(process->pid, &status, WNOHANG) : -1;
    if (reaped == 0)
        return false;
    process->pid = 0;
    if (reaped < 0)
        snprintf(out->how, sizeof out->how, "is gone");
    else if (WIFSIGNALED(status))
        snprintf(out->how, sizeof out->how, "was ended by signal %d (%s)", WTERMSIG(status),
                 strsignal(WTERMSIG(status)));
    else
        snprintf(out->how, sizeof out->how, "exited with status %d", WEXITSTATUS(status));
    return true;
}
