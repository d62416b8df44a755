/* runners.h - the function behind each command, by file. */
#pragma once

#include "tui/cli/command.h"

/* daemon.c */
command_runner run_status, run_requests, run_cancel, run_why, run_events;
/* ../top/top.c */
command_runner run_top;
/* catalog.c */
command_runner run_ls, run_show;
/* add.c */
command_runner run_add, run_merge, run_check, run_imports;
/* names.c */
command_runner run_promote, run_rollback, run_rm, run_disable, run_enable, run_rebase;
/* keep.c */
command_runner run_keep;
/* memory.c */
#define FRACTION_SETTING "adapter-memory-fraction"
command_runner run_preload, run_evict, run_pin, run_unpin, run_set;
/* verify.c, chat.c */
command_runner run_verify, run_chat;
/* ../eval/eval.c */
command_runner run_eval;
/* ../load/load.c */
command_runner run_load;
/* apply.c */
command_runner run_export, run_apply;
/* store.c */
command_runner run_backup, run_fsck, run_gc;
/* keys.c, usage.c */
command_runner run_key, run_usage;

/* Says so if the change that this reply is about has ended a canary. */
void print_ended_canary(const json_t *reply);
