#include "formats/tensors/pickle.h"

#include <stdlib.h>
#include <string.h>

#include "base/memory.h"

/* A tensor takes some 40 instructions. Each adds one value at most, so this bounds memory. */
#define MAX_INSTRUCTIONS (1U << 20)
#define MAX_ARGUMENTS 8
#define OPCODE_STOP '.'

static const struct {
    const char *module, *name;
} globals[] = {
    [GLOBAL_ORDERED_DICT] = {"collections", "OrderedDict"},
    [GLOBAL_REBUILD_TENSOR] = {"torch._utils", "_rebuild_tensor_v2"},
    [GLOBAL_REBUILD_PARAMETER] = {"torch._utils", "_rebuild_parameter"},
    [GLOBAL_F32_STORAGE] = {"torch", "FloatStorage"},
    [GLOBAL_F16_STORAGE] = {"torch", "HalfStorage"},
    [GLOBAL_BF16_STORAGE] = {"torch", "BFloat16Storage"},
};

struct reader {
    const uint8_t *at, *end;
    struct pickle *pickle;
    struct pickle_value stack, memo; /* only their items are used */
    struct error *err;
};

static bool fail_malformed(struct reader *reader)
{
    return fail(reader->err, ERR_INVALID, "its pickle is malformed");
}

static void append(struct pickle_value *list, struct pickle_value *item)
{
    list->items = array_reserve(list->items, &list->capacity, list->count + 1, sizeof *list->items);
    list->items[list->count++] = item;
}

static struct pickle_value *push_new(struct reader *reader, enum pickle_kind kind, int64_t integer)
{
    struct pickle_value *value = xmalloc(sizeof *value);
    *value =
        (struct pickle_value){.kind = kind, .integer = integer, .previous = reader->pickle->last};
    reader->pickle->last = value;
    append(&reader->stack, value);
    return value;
}

/* The value `depth` below the top, if it is there and of this kind. */
static struct pickle_value *peek(struct reader *reader, size_t depth, enum pickle_kind kind)
{
    if (depth >= reader->stack.count)
        return NULL;
    struct pickle_value *value = reader->stack.items[reader->stack.count - 1 - depth];
    return value->kind == kind ? value : NULL;
}

/* Removes the last mark from the stack, and gives the number of values that were above it. */
static bool take_mark(struct reader *reader, uint64_t *count)
{
    for (*count = 0; *count < reader->stack.count; (*count)++) {
        if (!peek(reader, *count, PICKLE_MARK))
            continue;
        struct pickle_value **mark = &reader->stack.items[--reader->stack.count - *count];
        memmove(mark, mark + 1, *count * sizeof *mark);
        return true;
    }
    return fail_malformed(reader);
}

static void move_top_values(struct reader *reader, size_t count, struct pickle_value *into)
{
    reader->stack.count -= count;
    for (size_t i = 0; i < count; i++)
        append(into, reader->stack.items[reader->stack.count + i]);
}

static bool read_number(struct reader *reader, uint64_t size_bytes, uint64_t *out)
{
    if (size_bytes > sizeof *out || size_bytes > (size_t)(reader->end - reader->at))
        return fail_malformed(reader);
    *out = 0;
    for (size_t i = 0; i < size_bytes; i++)
        *out |= (uint64_t)*reader->at++ << 8 * i;
    return true;
}

/* ---- Instructions. Each gets the number that follows its opcode, or its row's constant. */

static bool skip(struct reader *reader, uint64_t operand)
{
    (void)reader, (void)operand;
    return true;
}

static bool push_empty(struct reader *reader, uint64_t kind)
{
    return push_new(reader, (enum pickle_kind)kind, 0);
}

static bool push_unsigned(struct reader *reader, uint64_t number)
{
    return push_new(reader, PICKLE_INTEGER, (int64_t)number);
}

static bool push_signed(struct reader *reader, uint64_t size_bytes)
{
    uint64_t bits = 0;
    if (!read_number(reader, size_bytes, &bits))
        return false;
    uint64_t sign = size_bytes ? (uint64_t)1 << (8 * size_bytes - 1) : 0;
    return push_unsigned(reader, (bits ^ sign) - sign);
}

static bool push_string(struct reader *reader, uint64_t length)
{
    if (length > (size_t)(reader->end - reader->at) || memchr(reader->at, 0, length))
        return fail_malformed(reader);
    push_new(reader, PICKLE_STRING, 0)->text = xmemdup(reader->at, length);
    reader->at += length;
    return true;
}

static bool push_line(struct reader *reader)
{
    const uint8_t *newline = memchr(reader->at, '\n', reader->end - reader->at);
    if (!newline || !push_string(reader, newline - reader->at))
        return fail_malformed(reader);
    reader->at++;
    return true;
}

static bool push_global(struct reader *reader, uint64_t lines_to_read)
{
    for (uint64_t i = 0; i < lines_to_read; i++)
        if (!push_line(reader))
            return false;
    const struct pickle_value *module = peek(reader, 1, PICKLE_STRING);
    const struct pickle_value *name = peek(reader, 0, PICKLE_STRING);
    if (!module || !name)
        return fail_malformed(reader);
    reader->stack.count -= 2;
    for (size_t i = 0; i < COUNT_OF(globals); i++)
        if (strcmp(module->text, globals[i].module) == 0 &&
            strcmp(name->text, globals[i].name) == 0)
            return push_new(reader, PICKLE_GLOBAL, (int64_t)i);
    return fail(reader->err, ERR_UNSUPPORTED,
                "its pickle names %.100s.%.100s, and lorad reads only f32, f16 and bf16 tensors",
                module->text, name->text);
}

static bool make_tuple(struct reader *reader, uint64_t count)
{
    if (count > reader->stack.count)
        return fail_malformed(reader);
    struct pickle_value items = {0};
    move_top_values(reader, count, &items);
    struct pickle_value *tuple = push_new(reader, PICKLE_TUPLE, 0);
    tuple->items = items.items;
    tuple->count = items.count;
    return true;
}

static bool set_items(struct reader *reader, uint64_t count)
{
    struct pickle_value *dict = peek(reader, count, PICKLE_DICT);
    if (!dict || count % 2 != 0)
        return fail_malformed(reader);
    move_top_values(reader, count, dict);
    return true;
}

/* Python numbers the memo's entries in order. */
static bool remember(struct reader *reader, uint64_t index)
{
    if (reader->stack.count == 0 || index != reader->memo.count)
        return fail_malformed(reader);
    append(&reader->memo, reader->stack.items[reader->stack.count - 1]);
    return true;
}

static bool remember_next(struct reader *reader, uint64_t operand)
{
    (void)operand;
    return remember(reader, reader->memo.count);
}

static bool recall(struct reader *reader, uint64_t index)
{
    if (index >= reader->memo.count)
        return fail_malformed(reader);
    append(&reader->stack, reader->memo.items[index]);
    return true;
}

/* Replaces the top `taken` values, the last of them a tuple, by a node with the tuple's items. */
static bool wrap_tuple(struct reader *reader, size_t taken, enum pickle_kind kind, int64_t integer)
{
    const struct pickle_value *tuple = peek(reader, 0, PICKLE_TUPLE);
    if (!tuple || tuple->count > (kind == PICKLE_DICT ? 0 : MAX_ARGUMENTS))
        return fail_malformed(reader);
    reader->stack.count -= taken;
    struct pickle_value *node = push_new(reader, kind, integer);
    for (size_t i = 0; i < tuple->count; i++)
        append(node, tuple->items[i]);
    return true;
}

static bool note_call(struct reader *reader, uint64_t operand)
{
    (void)operand;
    const struct pickle_value *callee = peek(reader, 1, PICKLE_GLOBAL);
    if (!callee)
        return fail_malformed(reader);
    return wrap_tuple(reader, 2, callee->integer == GLOBAL_ORDERED_DICT ? PICKLE_DICT : PICKLE_CALL,
                      callee->integer);
}

static bool note_persistent_id(struct reader *reader, uint64_t operand)
{
    (void)operand;
    return wrap_tuple(reader, 1, PICKLE_PERSISTENT, 0);
}

/* A state dictionary's only attribute is _metadata, which holds its modules' versions. */
static bool drop_attributes(struct reader *reader, uint64_t operand)
{
    (void)operand;
    if (!peek(reader, 1, PICKLE_DICT))
        return fail_malformed(reader);
    reader->stack.count--;
    return true;
}

static const struct instruction {
    bool (*run)(struct reader *reader, uint64_t operand);
    uint8_t operand_bytes;
    uint8_t constant;
    bool to_mark; /* the operand is the number of values above the last mark */
} instructions[256] = {
    [0x80] = {skip, .operand_bytes = 1},                /* PROTO */
    [0x95] = {skip, .operand_bytes = 8},                /* FRAME */
    ['('] = {push_empty, .constant = PICKLE_MARK},      /* MARK */
    ['N'] = {push_empty, .constant = PICKLE_CONSTANT},  /* NONE */
    [0x88] = {push_empty, .constant = PICKLE_CONSTANT}, /* NEWTRUE */
    [0x89] = {push_empty, .constant = PICKLE_CONSTANT}, /* NEWFALSE */
    ['}'] = {push_empty, .constant = PICKLE_DICT},      /* EMPTY_DICT */
    ['K'] = {push_unsigned, .operand_bytes = 1},        /* BININT1 */
    ['M'] = {push_unsigned, .operand_bytes = 2},        /* BININT2 */
    ['J'] = {push_signed, .constant = 4},               /* BININT */
    [0x8a] = {push_signed, .operand_bytes = 1},         /* LONG1 */
    [0x8c] = {push_string, .operand_bytes = 1},         /* SHORT_BINUNICODE */
    ['X'] = {push_string, .operand_bytes = 4},          /* BINUNICODE */
    ['c'] = {push_global, .constant = 2},               /* GLOBAL */
    [0x93] = {push_global, .constant = 0},              /* STACK_GLOBAL */
    [')'] = {make_tuple, .constant = 0},                /* EMPTY_TUPLE */
    [0x85] = {make_tuple, .constant = 1},               /* TUPLE1 */
    [0x86] = {make_tuple, .constant = 2},               /* TUPLE2 */
    [0x87] = {make_tuple, .constant = 3},               /* TUPLE3 */
    ['t'] = {make_tuple, .to_mark = true},              /* TUPLE */
    ['s'] = {set_items, .constant = 2},                 /* SETITEM */
    ['u'] = {set_items, .to_mark = true},               /* SETITEMS */
    ['q'] = {remember, .operand_bytes = 1},             /* BINPUT */
    ['r'] = {remember, .operand_bytes = 4},             /* LONG_BINPUT */
    [0x94] = {.run = remember_next},                    /* MEMOIZE */
    ['h'] = {recall, .operand_bytes = 1},               /* BINGET */
    ['j'] = {recall, .operand_bytes = 4},               /* LONG_BINGET */
    ['R'] = {.run = note_call},                         /* REDUCE */
    ['Q'] = {.run = note_persistent_id},                /* BINPERSID */
    ['b'] = {.run = drop_attributes},                   /* BUILD */
};

static bool follow_instructions(struct reader *reader)
{
    for (uint32_t done = 0; done < MAX_INSTRUCTIONS; done++) {
        uint64_t opcode = 0;
        if (!read_number(reader, 1, &opcode))
            return false;
        if (opcode == OPCODE_STOP)
            return reader->stack.count == 1 || fail_malformed(reader);
        const struct instruction *instruction = &instructions[opcode];
        if (!instruction->run)
            return fail(reader->err, ERR_UNSUPPORTED,
                        "its pickle holds more than tensors (opcode 0x%02x)", (unsigned)opcode);
        uint64_t operand = instruction->constant;
        if ((instruction->to_mark && !take_mark(reader, &operand)) ||
            (instruction->operand_bytes &&
             !read_number(reader, instruction->operand_bytes, &operand)) ||
            !instruction->run(reader, operand))
            return false;
    }
    return fail(reader->err, ERR_TOO_LARGE, "its pickle has more than %u instructions",
                MAX_INSTRUCTIONS);
}

bool pickle_read(const uint8_t *bytes, size_t size_bytes, struct pickle *out, struct error *err)
{
    *out = (struct pickle){0};
    struct reader reader = {.at = bytes, .end = bytes + size_bytes, .pickle = out, .err = err};
    if (follow_instructions(&reader))
        out->root = reader.stack.items[0];
    free(reader.stack.items);
    free(reader.memo.items);
    return out->root;
}

void pickle_free(struct pickle *pickle)
{
    while (pickle->last) {
        struct pickle_value *value = pickle->last;
        pickle->last = value->previous;
        free(value->text);
        free(value->items);
        free(value);
    }
}
