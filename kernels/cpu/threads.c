/* threads.c - a team of threads that share out one job at a time.
 *
 * A step is hundreds of jobs a few microseconds apart, so a thread spins for a moment before it
 * sleeps. A job waits for its tasks and never for a thread: on a busy machine, a helper that gets
 * no processor claims nothing and holds nobody up.
 */
#include "kernels/cpu/threads.h"

#include <errno.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdlib.h>
#include <time.h>

#define SPIN_NS 40000

struct helper {
    struct threads *team;
    pthread_t thread;
    uint32_t number;
};

struct bell {
    pthread_cond_t rung;
    atomic_uint sleepers;
};

struct threads {
    /* The job. A helper reads it only while it holds an unfinished task, so it cannot change. */
    task_function *function;
    const void *context;
    uint32_t tasks;

    atomic_uint unclaimed;
    atomic_uint unfinished;
    atomic_bool stopping;
    pthread_mutex_t lock;
    struct bell posted;
    struct bell finished;

    uint32_t size;
    uint32_t helper_count;
    struct helper helpers[];
};

int64_t cpu_now_ns(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1000000000LL + now.tv_nsec;
}

static void relax(void)
{
#if defined(__x86_64__)
    __builtin_ia32_pause();
#endif
}

static void await(struct threads *team, struct bell *bell, bool (*ready)(struct threads *))
{
    if (ready(team))
        return;
    for (int64_t until = cpu_now_ns() + SPIN_NS; cpu_now_ns() < until; relax())
        if (ready(team))
            return;

    /* Counting ourselves before the last look means that `ring` sees us, or we see its news. */
    pthread_mutex_lock(&team->lock);
    bell->sleepers++;
    while (!ready(team))
        pthread_cond_wait(&bell->rung, &team->lock);
    bell->sleepers--;
    pthread_mutex_unlock(&team->lock);
}

static void ring(struct threads *team, struct bell *bell)
{
    if (!bell->sleepers)
        return;
    pthread_mutex_lock(&team->lock);
    pthread_cond_broadcast(&bell->rung);
    pthread_mutex_unlock(&team->lock);
}

static bool is_posted(struct threads *team)
{
    return team->unclaimed || team->stopping;
}

static bool is_finished(struct threads *team)
{
    return !team->unfinished;
}

/* Claims shrink as the job runs out: long runs read memory in order, short ones end together. */
static void take_tasks(struct threads *team, uint32_t thread)
{
    for (unsigned left = team->unclaimed; left; left = team->unclaimed) {
        unsigned claim = (left - 1) / (2 * team->size) + 1;
        if (!atomic_compare_exchange_weak(&team->unclaimed, &left, left - claim))
            continue;
        for (uint32_t i = 0; i < claim; i++)
            team->function(team->context, team->tasks - left + i, thread);
        if (atomic_fetch_sub(&team->unfinished, claim) == claim)
            ring(team, &team->finished);
    }
}

static void *help(void *argument)
{
    const struct helper *helper = argument;
    struct threads *team = helper->team;
    while (!team->stopping) {
        await(team, &team->posted, is_posted);
        take_tasks(team, helper->number);
    }
    return NULL;
}

void threads_run(struct threads *team, uint32_t count, task_function *function, const void *context)
{
    if (count == 1 || team->size == 1) {
        for (uint32_t task = 0; task < count; task++)
            function(context, task, 0);
        return;
    }
    team->function = function;
    team->context = context;
    team->tasks = count;
    team->unfinished = count;
    team->unclaimed = count;
    ring(team, &team->posted);
    take_tasks(team, 0);
    await(team, &team->finished, is_finished);
}

struct threads *threads_start(uint32_t count)
{
    struct threads *team = calloc(1, sizeof *team + count * sizeof(struct helper));
    if (!team)
        return NULL;
    team->size = count;
    pthread_mutex_init(&team->lock, NULL);
    pthread_cond_init(&team->posted.rung, NULL);
    pthread_cond_init(&team->finished.rung, NULL);

    for (uint32_t number = 1; number < count; number++) {
        struct helper *helper = &team->helpers[team->helper_count];
        *helper = (struct helper){.team = team, .number = number};
        int code = pthread_create(&helper->thread, NULL, help, helper);
        if (code) {
            threads_stop(team);
            errno = code;
            return NULL;
        }
        team->helper_count++;
    }
    return team;
}

void threads_stop(struct threads *team)
{
    if (!team)
        return;
    team->stopping = true;
    ring(team, &team->posted);
    for (uint32_t i = 0; i < team->helper_count; i++)
        pthread_join(team->helpers[i].thread, NULL);
    pthread_cond_destroy(&team->finished.rung);
    pthread_cond_destroy(&team->posted.rung);
    pthread_mutex_destroy(&team->lock);
    free(team);
}
