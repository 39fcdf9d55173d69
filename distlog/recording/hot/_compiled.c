/* What runs for each step and each collective, in C.
 *
 * Each function has a twin in Python, which is its definition: the methods of Core are those of
 * core.py, and the wrappers at the end are those of integrations/torch/ledger. What is rare is
 * left to Python.
 *
 * Only Python's public API is used, and nothing of torch's. Any call into Python may run a signal
 * handler, a finalizer or another thread, so an object that is needed across such a call is owned,
 * not borrowed. No field is trusted to have its type, and every error is passed up.
 */

#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <frameobject.h>
#include <structmember.h>

#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>

#if defined(Py_GIL_DISABLED) || !PY_LITTLE_ENDIAN
#error "This needs the GIL and a little-endian machine."
#endif

/* An OWNED variable gives up its reference when it goes out of scope. */
static inline void release(PyObject **object) { Py_XDECREF(*object); }
#define OWNED __attribute__((cleanup(release))) PyObject

/* As in events/timing.py, store/progress.py, events/collectives.py and ledger/book.py. */
enum { OTHER, COMPUTE, DATA, COMMUNICATION, EVALUATION };
enum { SETUP = 0, KNOWN_CALLERS = 3, MAX_REPEATS = 1 << 15 };

/* As in store/ring.py. */
enum { SLOTS = 256, MAX_DIMENSIONS = 5, METRIC_SLOTS = 256 };
enum { CALLING, ISSUED, WAITING, RETURNED };

typedef struct __attribute__((packed)) {
    int64_t shape[MAX_DIMENSIONS];
    uint8_t state, dimensions, unused[2];
    uint32_t site, calls;
    int64_t position, step, us, values, received, serial;
} Slot;

typedef struct __attribute__((packed)) {
    int64_t series, serial, step, us;
    double value;
} Metric;

typedef struct __attribute__((packed)) {
    Slot slots[SLOTS], inside;
    int64_t pattern_events;
    Metric metrics[METRIC_SLOTS];
} Ring;

/* The names of the methods that are called, and of torch's attributes, as Python strings. */
#define NAMES(X) \
    X(_get_sequence_number_for_group) X(dtype) X(enter_wait) X(is_cpu) X(issuer_of) X(limit) \
    X(number) X(numel) X(rootRank) X(shape)
#define DECLARE_NAME(name) PyObject *name;
static struct { NAMES(DECLARE_NAME) } names;

/* The attributes of distlog's own objects. With cold caches, finding one by its name takes about a
 * microsecond. So each is in its class's `__slots__`, and its place there is remembered. */
#define ATTRIBUTES(X) \
    X(book) X(by_id) X(core) X(enqueues) X(event) X(forget) X(groups) X(handles) X(is_timed) \
    X(issuer) X(known) X(last_pass) X(number) X(of_step) X(offset) X(parts) X(patterns) X(phases) \
    X(position) X(read_pass) X(sections) X(sequence) X(sites) X(timeline) X(waits)
typedef struct {
    PyObject *name, *type;
    Py_ssize_t offset;
} Attribute;
#define DECLARE_ATTRIBUTE(name) Attribute name;
static struct { ATTRIBUTES(DECLARE_ATTRIBUTE) } attributes;

/* Returns where `owner` keeps the attribute, or NULL if that is no slot. It sets no error. */
static PyObject **slot_of(PyObject *owner, Attribute *wanted) {
    PyTypeObject *type = Py_TYPE(owner);
    if ((PyObject *)type != wanted->type) {
        PyObject *found = type->tp_dict ? PyDict_GetItem(type->tp_dict, wanted->name) : NULL;
        if (!found || !Py_IS_TYPE(found, &PyMemberDescr_Type) || PyDescr_TYPE(found) != type)
            return NULL;
        PyMemberDef *member = ((PyMemberDescrObject *)found)->d_member;
        if (member->type != T_OBJECT_EX || member->flags) return NULL;
        wanted->offset = member->offset;
        wanted->type = Py_NewRef(type); /* for good, so that no other type gets its address */
    }
    return (PyObject **)((char *)owner + wanted->offset);
}

/* `owner` may be the NULL of a call that failed. */
static PyObject *get(PyObject *owner, Attribute *wanted) {
    if (!owner) return NULL;
    PyObject **slot = slot_of(owner, wanted);
    return slot && *slot ? Py_NewRef(*slot) : PyObject_GetAttr(owner, wanted->name);
}

static bool set(PyObject *owner, Attribute *wanted, PyObject *value) {
    PyObject **slot = slot_of(owner, wanted);
    if (slot) Py_XSETREF(*slot, Py_NewRef(value));
    return slot || PyObject_SetAttr(owner, wanted->name, value) == 0;
}

#define GET(owner, name) get(owner, &attributes.name)

/* ---- Plain values. A function that returns bool returns false with an error set. ---- */

static bool has_count(Py_ssize_t given, Py_ssize_t least, Py_ssize_t most) {
    if (given < least || given > most) {
        PyErr_Format(PyExc_TypeError, "takes %zd to %zd arguments, not %zd", least, most, given);
        return false;
    }
    return true;
}

/* `number` may be the NULL of a call that failed. */
static bool read_int(PyObject *number, int64_t *result) {
    if (!number) return false;
    *result = PyLong_AsLongLong(number);
    return *result != -1 || !PyErr_Occurred();
}

static bool read_int_within(PyObject *number, int64_t most, int64_t *result) {
    if (!read_int(number, result)) return false;
    if (*result < 0 || *result > most) {
        PyErr_Format(PyExc_OverflowError, "%lld is out of range", (long long)*result);
        return false;
    }
    return true;
}

static bool read_float(PyObject *number, double *result) {
    if (!number) return false;
    *result = PyFloat_AsDouble(number);
    return *result != -1 || !PyErr_Occurred();
}

static bool read_int_attribute(PyObject *owner, Attribute *wanted, int64_t *result) {
    OWNED *number = get(owner, wanted);
    return read_int(number, result);
}

static PyObject *none_if(bool has_worked) { return has_worked ? Py_NewRef(Py_None) : NULL; }

/* ---- The core. Its subclass inherits __init__ and the rare methods from core.py. ---- */

typedef struct {
    PyObject_HEAD
    PyObject *step, *thread, *lap, *buffer, *group, *section;
    PyObject *clock, *wall_clock, *publish, *on_switch;
    long long part, phase, beats, serial;
    double since, phase_since;
} Core;

static PyMemberDef core_members[] = {
    {"step", T_OBJECT_EX, offsetof(Core, step)},
    {"thread", T_OBJECT_EX, offsetof(Core, thread)},
    {"lap", T_OBJECT_EX, offsetof(Core, lap)},
    {"buffer", T_OBJECT_EX, offsetof(Core, buffer)},
    {"_group", T_OBJECT_EX, offsetof(Core, group)},
    {"_section", T_OBJECT_EX, offsetof(Core, section)},
    {"clock", T_OBJECT_EX, offsetof(Core, clock)},
    {"wall_clock", T_OBJECT_EX, offsetof(Core, wall_clock)},
    {"_publish", T_OBJECT_EX, offsetof(Core, publish)},
    {"on_switch", T_OBJECT_EX, offsetof(Core, on_switch)},
    {"part", T_LONGLONG, offsetof(Core, part)},
    {"phase", T_LONGLONG, offsetof(Core, phase)},
    {"beats", T_LONGLONG, offsetof(Core, beats)},
    {"serial", T_LONGLONG, offsetof(Core, serial)},
    {"since", T_DOUBLE, offsetof(Core, since)},
    {"_phase_since", T_DOUBLE, offsetof(Core, phase_since)},
    {NULL},
};

/* Returns a new reference to a field's value. One that is not set counts as None. */
static PyObject *value_of(PyObject *field) { return Py_NewRef(field ? field : Py_None); }

static bool is_none(PyObject *field) { return !field || field == Py_None; }

static bool is_own_thread(Core *core) {
    PyObject *thread = core->thread;
    return thread && PyLong_CheckExact(thread) &&
           PyLong_AsUnsignedLongMask(thread) == PyThread_get_thread_ident();
}

static bool read_clock(Core *core, double *seconds) {
    OWNED *clock = value_of(core->clock);
    OWNED *now = PyObject_CallNoArgs(clock);
    return read_float(now, seconds);
}

/* The view keeps the memory alive until it is released. */
static Ring *open_ring(Core *core, Py_buffer *view) {
    OWNED *buffer = value_of(core->buffer);
    if (PyObject_GetBuffer(buffer, view, PyBUF_WRITABLE) < 0) return NULL;
    if (view->len == sizeof(Ring)) return view->buf;
    PyBuffer_Release(view);
    PyErr_SetString(PyExc_ValueError, "the buffer is not of a ring's size");
    return NULL;
}

/* Does `core.lap.TABLE[key] += seconds`. */
static bool charge(Core *core, Attribute *of_lap, PyObject *key, double seconds) {
    if (!key) return false;
    double before;
    OWNED *lap = value_of(core->lap);
    OWNED *table = get(lap, of_lap);
    OWNED *item = table ? PyObject_GetItem(table, key) : NULL;
    if (!read_float(item, &before)) return false;
    OWNED *sum = PyFloat_FromDouble(before + seconds);
    return sum && PyObject_SetItem(table, key, sum) == 0;
}

static bool charge_phase(Core *core, double now) {
    double seconds = now - core->phase_since;
    OWNED *phase = PyLong_FromLongLong(core->phase);
    OWNED *section = value_of(core->section);
    if (!charge(core, &attributes.phases, phase, seconds)) return false;
    if (section != Py_None && !charge(core, &attributes.sections, section, seconds)) return false;
    core->phase_since = now;
    return true;
}

static bool publish(Core *core) {
    OWNED *function = value_of(core->publish);
    OWNED *step = is_none(core->step) ? PyLong_FromLong(0) : Py_NewRef(core->step);
    OWNED *phase = PyLong_FromLongLong(core->phase);
    OWNED *beats = PyLong_FromLongLong(core->beats);
    if (!step || !phase || !beats) return false;
    PyObject *arguments[] = {step, phase, beats};
    OWNED *result = PyObject_Vectorcall(function, arguments, 3, NULL);
    return result != NULL;
}

static bool switch_to(Core *core, int64_t part) {
    double now;
    if (!read_clock(core, &now)) return false;
    double seconds = now - core->since;
    OWNED *ended = PyLong_FromLongLong(core->part);
    OWNED *group = value_of(core->group);
    if (!charge(core, &attributes.parts, ended, seconds)) return false;
    if (group != Py_None && !charge(core, &attributes.waits, group, seconds)) return false;
    core->part = part;
    core->since = now;
    Py_XSETREF(core->group, Py_NewRef(Py_None));
    if (is_none(core->on_switch)) return true;
    OWNED *on_switch = value_of(core->on_switch);
    OWNED *result = PyObject_CallFunctionObjArgs(on_switch, ended, group, NULL);
    return result != NULL;
}

/* `sizes` is a tuple. */
static bool put_shape(Slot *slot, PyObject *sizes) {
    if (PyTuple_GET_SIZE(sizes) > MAX_DIMENSIONS) {
        PyErr_SetString(PyExc_IndexError, "a slot has no room for so many dimensions");
        return false;
    }
    slot->dimensions = (uint8_t)PyTuple_GET_SIZE(sizes);
    for (int i = 0; i < slot->dimensions; i++) {
        int64_t size;
        if (!read_int(PyTuple_GET_ITEM(sizes, i), &size)) return false;
        slot->shape[i] = size;
    }
    return true;
}

/* Adds the step and the time to a call, and writes it. Returns its serial number, or 0. A call
 * that `is_native` has a slot of its own. */
static int64_t issue(Core *core, Slot call, bool is_native) {
    int64_t step_number = -1, ns;
    OWNED *step = value_of(core->step);
    if (step != Py_None && !read_int(step, &step_number)) return 0;
    OWNED *clock = value_of(core->wall_clock);
    OWNED *now = PyObject_CallNoArgs(clock);
    if (!read_int(now, &ns)) return 0;
    call.step = step_number;
    call.us = ns / 1000;

    Py_buffer view;
    Ring *ring = open_ring(core, &view);
    if (!ring) return 0;
    int64_t serial = is_native ? 1 : ++core->serial;
    Slot *slot = is_native ? &ring->inside : &ring->slots[(uint64_t)serial % SLOTS];
    /* A kill may come at any instruction, and a slot with no serial number is not read. */
    slot->serial = 0;
    atomic_thread_fence(memory_order_release);
    memcpy(slot, &call, offsetof(Slot, serial));
    atomic_thread_fence(memory_order_release);
    slot->serial = serial;
    PyBuffer_Release(&view);
    return serial;
}

static bool mark(Core *core, int64_t serial, uint8_t state) {
    Py_buffer view;
    Ring *ring = open_ring(core, &view);
    if (!ring) return false;
    Slot *slot = &ring->slots[(uint64_t)serial % SLOTS];
    if (slot->serial == serial) slot->state = state;
    PyBuffer_Release(&view);
    return true;
}

static PyObject *core_begin_step(Core *core, PyObject *const *args, Py_ssize_t count) {
    int64_t phase;
    if (!has_count(count, 2, 2) || !read_int(args[1], &phase)) return NULL;
    OWNED *thread = PyLong_FromUnsignedLong(PyThread_get_thread_ident());
    if (!thread) return NULL;
    Py_XSETREF(core->step, Py_NewRef(args[0]));
    Py_XSETREF(core->thread, Py_NewRef(thread));
    core->phase = phase;
    core->beats++;
    return none_if(publish(core));
}

static PyObject *core_enter_phase(Core *core, PyObject *argument) {
    int64_t phase;
    double now;
    if (!read_int(argument, &phase) || !read_clock(core, &now)) return NULL;
    if (!charge_phase(core, now)) return NULL;
    core->phase = is_none(core->step) ? SETUP : phase;
    return none_if(publish(core));
}

static PyObject *core_charge_phase(Core *core, PyObject *argument) {
    double now;
    return none_if(read_float(argument, &now) && charge_phase(core, now));
}

static PyObject *core_beat(Core *core, PyObject *unused) {
    core->beats++;
    return none_if(publish(core));
}

static PyObject *core_enter(Core *core, PyObject *argument) {
    int64_t part, outer = core->part;
    if (outer > COMPUTE || !is_own_thread(core)) Py_RETURN_NONE;
    if (!read_int(argument, &part) || !switch_to(core, part)) return NULL;
    return PyLong_FromLongLong(outer);
}

static PyObject *core_enter_wait(Core *core, PyObject *const *args, Py_ssize_t count) {
    if (!has_count(count, 2, 2)) return NULL;
    int64_t outer = core->part;
    bool is_trainer = is_own_thread(core) || (args[1] == Py_True && outer == COMPUTE);
    if (outer > DATA || !is_none(core->group) || !is_trainer) Py_RETURN_NONE;
    if (!switch_to(core, outer == DATA ? DATA : COMMUNICATION)) return NULL;
    Py_XSETREF(core->group, Py_NewRef(args[0]));
    return PyLong_FromLongLong(outer);
}

static PyObject *core_leave(Core *core, PyObject *argument) {
    int64_t outer;
    if (argument == Py_None) Py_RETURN_NONE;
    return none_if(read_int(argument, &outer) && switch_to(core, outer));
}

static PyObject *core_move(Core *core, PyObject *const *args, Py_ssize_t count) {
    double seconds;
    if (!has_count(count, 3, 3) || !read_float(args[0], &seconds)) return NULL;
    return none_if(charge(core, &attributes.parts, args[1], -seconds) &&
                   charge(core, &attributes.parts, args[2], seconds));
}

static bool are_floats(PyObject *list) {
    if (!list) return false;
    bool are_all = PyList_CheckExact(list);
    for (Py_ssize_t i = 0; are_all && i < PyList_GET_SIZE(list); i++)
        are_all = PyFloat_CheckExact(PyList_GET_ITEM(list, i));
    if (!are_all) PyErr_SetString(PyExc_TypeError, "takes a list of floats");
    return are_all;
}

/* Adds each item of `times` to that of `totals`, and sets it to zero. No Python code runs. */
static bool fold(PyObject *times, PyObject *totals) {
    if (!are_floats(times) || !are_floats(totals)) return false;
    for (Py_ssize_t i = 0; i < Py_MIN(PyList_GET_SIZE(times), PyList_GET_SIZE(totals)); i++) {
        double seconds = PyFloat_AS_DOUBLE(PyList_GET_ITEM(times, i));
        if (seconds == 0) continue;
        OWNED *sum = PyFloat_FromDouble(PyFloat_AS_DOUBLE(PyList_GET_ITEM(totals, i)) + seconds);
        OWNED *zero = sum ? PyFloat_FromDouble(0) : NULL;
        if (!zero) return false;
        PyList_SetItem(totals, i, Py_NewRef(sum));
        PyList_SetItem(times, i, Py_NewRef(zero));
    }
    return true;
}

static PyObject *core_fold_lap(Core *core, PyObject *const *args, Py_ssize_t count) {
    double shortest, longest, until, length = 0;
    if (!has_count(count, 5, 5) || !read_float(args[2], &shortest)) return NULL;
    if (!read_float(args[3], &longest) || !read_float(args[4], &until)) return NULL;
    OWNED *lap = value_of(core->lap);
    OWNED *sections = GET(lap, sections);
    int has_sections = sections ? PyObject_IsTrue(sections) : -1;
    if (has_sections || !is_none(core->section) || core->part > COMPUTE)
        return none_if(has_sections >= 0);
    if (!switch_to(core, core->part) || !charge_phase(core, core->since)) return NULL;
    OWNED *phases = GET(lap, phases);
    OWNED *parts = phases ? GET(lap, parts) : NULL;
    if (!are_floats(parts)) return NULL;
    for (Py_ssize_t i = 0; i < PyList_GET_SIZE(parts); i++) {
        double seconds = PyFloat_AS_DOUBLE(PyList_GET_ITEM(parts, i));
        if (seconds != 0 && i >= EVALUATION) Py_RETURN_NONE;
        length += seconds;
    }
    if (length < shortest || length > longest || core->since > until) Py_RETURN_NONE;
    return fold(parts, args[0]) && fold(phases, args[1]) ? PyFloat_FromDouble(length) : NULL;
}

static PyObject *core_issue(Core *core, PyObject *const *args, Py_ssize_t count) {
    int64_t site, position, values = -1, received = -1, calls = 1, state = CALLING;
    if (!has_count(count, 2, 7)) return NULL;
    if (!read_int_within(args[0], UINT32_MAX, &site) || !read_int(args[1], &position)) return NULL;
    if (count > 3 && !read_int(args[3], &values)) return NULL;
    if (count > 4 && !read_int(args[4], &received)) return NULL;
    if (count > 5 && !read_int_within(args[5], UINT32_MAX, &calls)) return NULL;
    if (count > 6 && !read_int_within(args[6], UINT8_MAX, &state)) return NULL;
    Slot call = {.state = state, .site = site, .calls = calls, .position = position,
                 .values = values, .received = received};
    OWNED *sizes = count > 2 ? PySequence_Tuple(args[2]) : PyTuple_New(0);
    if (!sizes || !put_shape(&call, sizes)) return NULL;
    int64_t serial = issue(core, call, false);
    return PyErr_Occurred() ? NULL : PyLong_FromLongLong(serial);
}

static PyObject *core_mark(Core *core, PyObject *const *args, Py_ssize_t count) {
    int64_t serial, state;
    if (!has_count(count, 2, 2) || !read_int(args[0], &serial)) return NULL;
    if (!read_int_within(args[1], UINT8_MAX, &state)) return NULL;
    return none_if(mark(core, serial, (uint8_t)state));
}

static PyObject *core_enter_native_code(Core *core, PyObject *const *args, Py_ssize_t count) {
    int64_t site, position, calls;
    if (!has_count(count, 3, 3) || !read_int_within(args[0], UINT32_MAX, &site)) return NULL;
    if (!read_int(args[1], &position) || !read_int_within(args[2], UINT32_MAX, &calls)) return NULL;
    Slot call = {.state = CALLING, .site = site, .calls = calls, .position = position,
                 .values = -1, .received = -1};
    return none_if(issue(core, call, true));
}

static PyObject *core_leave_native_code(Core *core, PyObject *unused) {
    Py_buffer view;
    Ring *ring = open_ring(core, &view);
    if (!ring) return NULL;
    ring->inside.serial = 0;
    atomic_thread_fence(memory_order_release);
    ring->inside = (Slot){0};
    PyBuffer_Release(&view);
    Py_RETURN_NONE;
}

static PyObject *core_put_metric(Core *core, PyObject *const *args, Py_ssize_t count) {
    int64_t slot, series, serial, step, us;
    double value;
    if (!has_count(count, 6, 6) || !read_int_within(args[0], METRIC_SLOTS - 1, &slot)) return NULL;
    if (!read_int(args[1], &series) || !read_int(args[2], &serial)) return NULL;
    if (!read_int(args[3], &step) || !read_int(args[4], &us)) return NULL;
    if (!read_float(args[5], &value)) return NULL;
    Py_buffer view;
    Ring *ring = open_ring(core, &view);
    if (!ring) return NULL;
    /* The time comes last, since a slot with none is free. */
    ring->metrics[slot] = (Metric){series, serial, step, 0, value};
    atomic_thread_fence(memory_order_release);
    ring->metrics[slot].us = us;
    PyBuffer_Release(&view);
    Py_RETURN_NONE;
}

static PyObject **field_at(PyObject *core, PyMemberDef *member) {
    return (PyObject **)((char *)core + member->offset);
}

/* The members that are objects come first. */
static int core_traverse(PyObject *core, visitproc visit, void *arg) {
    for (PyMemberDef *member = core_members; member->type == T_OBJECT_EX; member++)
        Py_VISIT(*field_at(core, member));
    return 0;
}

static int core_clear(PyObject *core) {
    for (PyMemberDef *member = core_members; member->type == T_OBJECT_EX; member++)
        Py_CLEAR(*field_at(core, member));
    return 0;
}

static void core_dealloc(PyObject *core) {
    PyObject_GC_UnTrack(core);
    core_clear(core);
    Py_TYPE(core)->tp_free(core);
}

#define FUNCTION(function) (PyCFunction)(void (*)(void))function

static PyMethodDef core_methods[] = {
    {"begin_step", FUNCTION(core_begin_step), METH_FASTCALL},
    {"enter_phase", FUNCTION(core_enter_phase), METH_O},
    {"_charge_phase", FUNCTION(core_charge_phase), METH_O},
    {"beat", FUNCTION(core_beat), METH_NOARGS},
    {"enter", FUNCTION(core_enter), METH_O},
    {"enter_wait", FUNCTION(core_enter_wait), METH_FASTCALL},
    {"leave", FUNCTION(core_leave), METH_O},
    {"move", FUNCTION(core_move), METH_FASTCALL},
    {"issue", FUNCTION(core_issue), METH_FASTCALL},
    {"mark", FUNCTION(core_mark), METH_FASTCALL},
    {"enter_native_code", FUNCTION(core_enter_native_code), METH_FASTCALL},
    {"leave_native_code", FUNCTION(core_leave_native_code), METH_NOARGS},
    {"fold_lap", FUNCTION(core_fold_lap), METH_FASTCALL},
    {"put_metric", FUNCTION(core_put_metric), METH_FASTCALL},
    {NULL},
};

static PyTypeObject CoreType = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "distlog.recording.hot._compiled.Core",
    .tp_basicsize = sizeof(Core),
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE | Py_TPFLAGS_HAVE_GC,
    .tp_new = PyType_GenericNew,
    .tp_dealloc = core_dealloc,
    .tp_traverse = core_traverse,
    .tp_clear = core_clear,
    .tp_members = core_members,
    .tp_methods = core_methods,
};

/* ---- The call site, as in ledger/sites.py ---- */

/* A subclass of dict, which has `__missing__`, is much slower to subscript. */
static PyObject *look_up(PyObject *dict, PyObject *key) {
    PyObject *found = PyDict_GetItemWithError(dict, key);
    return found || PyErr_Occurred() ? Py_XNewRef(found) : PyObject_GetItem(dict, key);
}

#if PY_VERSION_HEX < 0x030B0000
#define PyFrame_GetLasti(frame) (frame)->f_lasti
#endif

static uint64_t mixed(uint64_t hash, uint64_t value) {
    hash = (hash ^ value) * 0x9E3779B97F4A7C15;
    return hash ^ hash >> 32;
}

/* Returns a hash of the path. `owners` holds the owner of each file, PLUMBING and OWN. */
static PyObject *path_from(PyObject *owners, PyObject *start) {
    if (!PyTuple_Check(owners) || PyTuple_GET_SIZE(owners) != 3)
        return PyErr_Format(PyExc_TypeError, "the owners must be a tuple of three");
    if (!is_none(start) && !PyFrame_Check(start))
        return PyErr_Format(PyExc_TypeError, "a path starts at a frame");
    uint64_t path = 0;
    OWNED *frame = is_none(start) ? NULL : Py_NewRef(start);
    int callers = -1; /* until the user's line is found */
    while (frame) {
        OWNED *code = (PyObject *)PyFrame_GetCode((PyFrameObject *)frame);
        OWNED *owner = look_up(PyTuple_GET_ITEM(owners, 0), ((PyCodeObject *)code)->co_filename);
        if (!owner) return NULL;
        if (owner != PyTuple_GET_ITEM(owners, 1)) {
            path = mixed(mixed(path, (uintptr_t)code), PyFrame_GetLasti((PyFrameObject *)frame));
            if (callers >= 0 || owner == PyTuple_GET_ITEM(owners, 2)) callers++;
            if (callers == KNOWN_CALLERS) break;
        }
        Py_SETREF(frame, (PyObject *)PyFrame_GetBack((PyFrameObject *)frame));
    }
    return PyErr_Occurred() ? NULL : PyLong_FromUnsignedLongLong(path);
}

static PyObject *call_path(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    return has_count(count, 2, 2) ? path_from(args[0], args[1]) : NULL;
}

/* ---- The size of a call, as in ledger/operations.py ---- */

/* The fields of an Operation. All but the name are places among the arguments, or None. */
enum { NAME, GIVEN_AT, COUNTED_AT, EXPECTED_AT, SPLITS_AT, ROOT_AT, OPERATION_FIELDS };

typedef struct {
    PyObject *tensor, *dtype, *root;
    Slot slot;
} Call;

typedef struct {
    PyObject *const *values; /* those after the group, named ones included */
    Py_ssize_t count;
} Arguments;

static void release_call(Call *call) {
    Py_XDECREF(call->tensor);
    Py_XDECREF(call->dtype);
    Py_XDECREF(call->root);
}

static bool is_list(PyObject *value) {
    return PyList_CheckExact(value) || PyTuple_CheckExact(value);
}

/* Returns a borrowed argument, which the caller keeps alive. */
static PyObject *argument_at(PyObject *operation, int field, int further, Arguments arguments) {
    int64_t place;
    if (!read_int_within(PyTuple_GET_ITEM(operation, field), UINT8_MAX, &place)) return NULL;
    if (place + further < arguments.count) return arguments.values[place + further];
    return PyErr_Format(PyExc_IndexError, "the call has too few arguments");
}

static bool has_field(PyObject *operation, int field) {
    return PyTuple_GET_ITEM(operation, field) != Py_None;
}

/* Adds the number of values in a tensor, a list of them, or a list of such lists. */
static bool add_values(PyObject *tensors, int depth, int64_t *total) {
    if (!tensors) return false;
    if (depth < 2 && is_list(tensors)) {
        for (Py_ssize_t i = 0; i < PySequence_Fast_GET_SIZE(tensors); i++) {
            OWNED *item = Py_NewRef(PySequence_Fast_GET_ITEM(tensors, i));
            if (!add_values(item, depth + 1, total)) return false;
        }
        return true;
    }
    int64_t values;
    OWNED *number = PyObject_CallMethodNoArgs(tensors, names.numel);
    if (!read_int(number, &values)) return false;
    *total += values;
    return true;
}

/* Returns 1 if the call says how many values it expects, 0 if not, and -1 at an error. */
static int has_expectation(PyObject *operation, Arguments arguments) {
    if (!has_field(operation, EXPECTED_AT)) return 0;
    if (!has_field(operation, SPLITS_AT)) return 1;
    for (int further = 0; further < 2; further++) {
        PyObject *splits = argument_at(operation, SPLITS_AT, further, arguments);
        int has_splits = splits ? PyObject_IsTrue(splits) : -1;
        if (has_splits) return has_splits;
    }
    return 0;
}

static bool read_root(PyObject *operation, Arguments arguments, Call *call) {
    if (!has_field(operation, ROOT_AT)) {
        call->root = Py_NewRef(Py_None);
        return true;
    }
    PyObject *given = argument_at(operation, ROOT_AT, 0, arguments);
    if (!given) return false;
    bool is_rank = PyLong_CheckExact(given);
    call->root = is_rank ? Py_NewRef(given) : PyObject_GetAttr(given, names.rootRank);
    if (call->root && !PyLong_CheckExact(call->root)) Py_SETREF(call->root, Py_NewRef(Py_None));
    return call->root != NULL;
}

static bool measure(PyObject *operation, Arguments arguments, Call *call) {
    PyObject *given = argument_at(operation, GIVEN_AT, 0, arguments);
    if (!given) return false;
    call->tensor = is_list(given) ? PySequence_GetItem(given, 0) : Py_NewRef(given);
    if (call->tensor && is_list(call->tensor))
        Py_SETREF(call->tensor, PySequence_GetItem(call->tensor, 0));
    if (!call->tensor || !read_root(operation, arguments, call)) return false;

    int64_t values = 0, received = 0;
    if (!add_values(argument_at(operation, COUNTED_AT, 0, arguments), 0, &values)) return false;
    int expects = has_expectation(operation, arguments);
    if (expects < 0) return false;
    if (expects && !add_values(argument_at(operation, EXPECTED_AT, 0, arguments), 0, &received))
        return false;
    call->slot.values = values;
    call->slot.received = expects ? received : -1;

    call->dtype = PyObject_GetAttr(call->tensor, names.dtype);
    OWNED *shape = call->dtype ? PyObject_GetAttr(call->tensor, names.shape) : NULL;
    if (shape && !PyTuple_Check(shape)) Py_SETREF(shape, PySequence_Tuple(shape));
    return shape && put_shape(&call->slot, shape);
}

/* ---- A collective's entry, as in ledger/calls.py and ledger/book.py ---- */

/* A wrapper is a built-in function whose `self` is a tuple of these. */
enum { ORIGINAL, IN_PYTHON, PROCESS, SURVIVE, WAITING_THREADS, OWNERS, OPERATION, WRAPPER_FIELDS };
#define FIELD(name) PyTuple_GET_ITEM(wrapper, name)

/* Python's twin will meet the same error, and knows what to do. But one that has come through
 * Python code may be a signal handler's, which must reach the job. */
static void leave_to_python(void) {
    PyObject *kind, *error, *traceback;
    PyErr_Fetch(&kind, &error, &traceback);
    bool is_plain = !traceback && PyErr_GivenExceptionMatches(kind, PyExc_Exception);
    PyErr_Restore(kind, error, traceback);
    if (is_plain) PyErr_Clear();
}

/* Hands the error to the guard. Returns false if it is the job's, and so is still set. */
static bool survive(PyObject *wrapper) {
    if (!PyErr_ExceptionMatches(PyExc_Exception)) return false;
    OWNED *kind;
    OWNED *error;
    OWNED *traceback;
    PyErr_Fetch(&kind, &error, &traceback);
    PyErr_NormalizeException(&kind, &error, &traceback);
    if (traceback) PyException_SetTraceback(error, traceback);
    OWNED *result = PyObject_CallOneArg(FIELD(SURVIVE), error);
    return result != NULL;
}

static PyObject *series_for(PyObject *of_group, PyObject *tensor) {
    if (PyList_GET_SIZE(of_group) == 1) return PySequence_GetItem(of_group, 0);
    OWNED *is_cpu = PyObject_GetAttr(tensor, names.is_cpu);
    return is_cpu ? PySequence_GetItem(of_group, is_cpu == Py_True ? 0 : -1) : NULL;
}

/* Returns None unless this thread works for the backward pass whose path Python has found. */
static PyObject *path_of_backward_pass(PyObject *sites) {
    OWNED *reader = GET(sites, read_pass);
    OWNED *now = reader ? PyObject_CallNoArgs(reader) : NULL;
    OWNED *last = now ? GET(sites, last_pass) : NULL;
    OWNED *id = last ? PySequence_GetItem(last, 0) : NULL;
    int is_same = id ? PyObject_RichCompareBool(id, now, Py_EQ) : -1;
    return is_same > 0 ? PySequence_GetItem(last, 1) : none_if(is_same == 0);
}

static PyObject *site_of(
    PyObject *wrapper, PyObject *book, Core *core, PyObject *series, Call *call
) {
    PyObject *op = PyTuple_GET_ITEM(FIELD(OPERATION), NAME);
    OWNED *sites = GET(book, sites);
    if (!sites) return NULL;
    OWNED *path = is_own_thread(core) ? path_from(FIELD(OWNERS), (PyObject *)PyEval_GetFrame())
                                      : path_of_backward_pass(sites);
    OWNED *key = path ? PyTuple_Pack(6, series, op, call->dtype, call->root, Py_None, path) : NULL;
    OWNED *known = key ? GET(sites, known) : NULL;
    PyObject *site = known ? PyDict_GetItemWithError(known, key) : NULL;
    if (site || PyErr_Occurred()) return Py_XNewRef(site);
    PyObject *arguments[] = {sites, series, op, call->tensor, call->root};
    return PyObject_VectorcallMethod(names.number, arguments, 5, NULL);
}

/* Returns NULL with no error if the process has no book yet, or its core is in Python. */
static PyObject *core_of(PyObject *book) {
    OWNED *core = is_none(book) ? NULL : GET(book, core);
    return core && PyObject_TypeCheck(core, &CoreType) ? Py_NewRef(core) : NULL;
}

/* Moves the series on past the slot's calls, and adds them to the step's pattern and the ring. */
static bool add_calls(
    PyObject *book, Core *core, PyObject *series, PyObject *site, Slot slot, int64_t *serial
) {
    int64_t site_number;
    if (!read_int_within(site, UINT32_MAX, &site_number)) return false;
    slot.site = (uint32_t)site_number;
    OWNED *last = PyLong_FromLongLong(slot.position + slot.calls - 1);
    if (!last || !set(series, &attributes.position, last)) return false;
    OWNED *patterns = GET(book, patterns);
    OWNED *of_step = GET(patterns, of_step);
    if (!of_step) return false;
    for (uint32_t i = 0; i < Py_MIN(slot.calls, (uint32_t)MAX_REPEATS); i++)
        if (PyList_Append(of_step, site) < 0) return false;
    if (!(*serial = issue(core, slot, false))) return !PyErr_Occurred();
    if (*serial % SLOTS) return true;
    OWNED *result = PyObject_CallMethodNoArgs(patterns, names.limit);
    return result != NULL;
}

/* Sets `issued` to the count of the series' calls. `group` may be NULL, and else has only one
 * backend. It is quicker to ask than the series. */
static bool catch_up(
    PyObject *book, Core *core, PyObject *series, PyObject *group, uint8_t state, int64_t *issued
) {
    OWNED *sequence = GET(series, sequence);
    if (!sequence) return false;
    if (sequence == Py_None) return read_int_attribute(series, &attributes.position, issued);
    int64_t offset, position, serial;
    OWNED *count = group ? PyObject_CallMethodNoArgs(group, names._get_sequence_number_for_group)
                         : PyObject_CallNoArgs(sequence);
    if (!read_int(count, issued)) return false;
    if (!read_int_attribute(series, &attributes.offset, &offset)) return false;
    if (!read_int_attribute(series, &attributes.position, &position)) return false;
    *issued -= offset;
    if (*issued <= position) return true;
    OWNED *site = GET(series, issuer);
    if (site == Py_None) Py_SETREF(site, PyObject_CallMethodOneArg(book, names.issuer_of, series));
    Slot slot = {.state = state, .calls = (uint32_t)(*issued - position), .position = position + 1,
                 .values = -1, .received = -1};
    return site && add_calls(book, core, series, site, slot, &serial);
}

static PyObject *book_catch_up(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    int64_t state = RETURNED, issued;
    if (!has_count(count, 2, 3) || (count > 2 && !read_int_within(args[2], UINT8_MAX, &state)))
        return NULL;
    OWNED *core = core_of(args[0]);
    if (!core) return PyErr_Format(PyExc_TypeError, "takes a Book whose core is in C");
    return none_if(catch_up(args[0], (Core *)core, args[1], NULL, (uint8_t)state, &issued));
}

/* Returns the call's series, and sets its serial number. With neither a series nor an error, the
 * call is an odd one, and nothing has changed. */
static PyObject *enter(
    PyObject *wrapper, PyObject *book, Core *core, PyObject *group, Arguments given, int64_t *serial
) {
    OWNED *groups = GET(book, groups);
    OWNED *by_id = GET(groups, by_id);
    OWNED *id = by_id ? PyLong_FromVoidPtr(group) : NULL;
    OWNED *of_group = id ? Py_XNewRef(PyDict_GetItemWithError(by_id, id)) : NULL;
    if (!of_group || !PyList_Check(of_group)) return NULL;

    __attribute__((cleanup(release_call))) Call call = {.slot = {.state = CALLING, .calls = 1}};
    bool is_measured = measure(FIELD(OPERATION), given, &call);
    OWNED *series = is_measured ? series_for(of_group, call.tensor) : NULL;
    if (!series) {
        leave_to_python();
        return NULL;
    }
    int64_t position;
    OWNED *site = site_of(wrapper, book, core, series, &call);
    PyObject *only_backend = PyList_GET_SIZE(of_group) == 1 ? group : NULL;
    if (!site || !catch_up(book, core, series, only_backend, RETURNED, &position)) return NULL;
    call.slot.position = position + 1;
    return add_calls(book, core, series, site, call.slot, serial) ? Py_NewRef(series) : NULL;
}

/* ---- The wrappers, as in ledger/calls.py ---- */

/* Returns what `leave` needs. A call that is no `wait` counts as one only in a timed step. */
static PyObject *enter_wait(PyObject *book, Core *core, PyObject *series, bool is_wait) {
    OWNED *timeline = GET(book, timeline);
    OWNED *is_timed = GET(timeline, is_timed);
    if (!is_timed) return NULL;
    if (is_timed == Py_False && !is_wait) Py_RETURN_NONE;
    OWNED *may_be_beside = is_timed == Py_False ? Py_NewRef(Py_False) : GET(series, enqueues);
    if (!may_be_beside) return NULL;
    if (may_be_beside != Py_False || !is_own_thread(core))
        return PyObject_CallMethodOneArg(book, names.enter_wait, series);
    OWNED *event = GET(series, event);
    OWNED *number = GET(event, number);
    return number ? core_enter_wait(core, (PyObject *[]){number, Py_False}, 2) : NULL;
}

/* As in a `finally`: an error that is set stays, unless another takes its place. */
static bool leave_finally(Core *core, PyObject *outer) {
    if (outer == Py_None) return !PyErr_Occurred();
    OWNED *kind;
    OWNED *error;
    OWNED *traceback;
    PyErr_Fetch(&kind, &error, &traceback);
    OWNED *result = core_leave(core, outer);
    if (result && kind) PyErr_Restore(Py_NewRef(kind), Py_XNewRef(error), Py_XNewRef(traceback));
    return result && !kind;
}

static bool keep_handle(PyObject *book, PyObject *work, PyObject *series, int64_t serial) {
    OWNED *handles = GET(book, handles);
    OWNED *pop = handles ? GET(book, forget) : NULL;
    OWNED *id = pop ? PyLong_FromVoidPtr(work) : NULL;
    OWNED *forget = id ? PyMethod_New(pop, id) : NULL;
    OWNED *held = forget ? PyWeakref_NewRef(work, forget) : NULL;
    if (forget && !held && PyErr_ExceptionMatches(PyExc_TypeError)) {
        PyErr_Clear(); /* it is no handle */
        return true;
    }
    OWNED *number = held ? PyLong_FromLongLong(serial) : NULL;
    OWNED *call = number ? PyTuple_Pack(3, series, number, held) : NULL;
    return call && PyObject_SetItem(handles, id, call) == 0;
}

#define WRAPPER(name) \
    PyObject *name(PyObject *wrapper, PyObject *const *args, Py_ssize_t count, PyObject *keywords)
#define PASS_TO(name) PyObject_Vectorcall(FIELD(name), args, count, keywords)

static WRAPPER(collective) {
    OWNED *book = GET(FIELD(PROCESS), book);
    OWNED *held_core = core_of(book);
    Core *core = (Core *)held_core;
    int64_t serial = 0;
    Arguments given = {args + 1, count - 1 + (keywords ? PyTuple_GET_SIZE(keywords) : 0)};
    OWNED *series = core && count ? enter(wrapper, book, core, args[0], given, &serial) : NULL;
    if (PyErr_Occurred()) return survive(wrapper) ? PASS_TO(ORIGINAL) : NULL;
    if (!series) return PASS_TO(IN_PYTHON);

    OWNED *outer = enter_wait(book, core, series, false);
    if (!outer) return NULL;
    OWNED *work = PASS_TO(ORIGINAL);
    if (!leave_finally(core, outer) || !mark(core, serial, work == Py_None ? RETURNED : ISSUED))
        return NULL;
    return work == Py_None || keep_handle(book, work, series, serial) ? Py_NewRef(work) : NULL;
}

/* Calls the original. There is no frame to show the watchdog that this thread waits. */
static WRAPPER(shown_wait) {
    OWNED *thread = PyLong_FromUnsignedLong(PyThread_get_thread_ident());
    if (!thread || PySet_Add(FIELD(WAITING_THREADS), thread) < 0) return NULL;
    PyObject *result = PASS_TO(ORIGINAL), *kind, *error, *traceback;
    PyErr_Fetch(&kind, &error, &traceback);
    PySet_Discard(FIELD(WAITING_THREADS), thread);
    PyErr_Restore(kind, error, traceback);
    return result;
}

static WRAPPER(wait_for_work) {
    OWNED *book = GET(FIELD(PROCESS), book);
    OWNED *held_core = core_of(book);
    Core *core = (Core *)held_core;
    OWNED *handles = core && count ? GET(book, handles) : NULL;
    OWNED *id = handles ? PyLong_FromVoidPtr(args[0]) : NULL;
    OWNED *call = id ? Py_XNewRef(PyDict_GetItemWithError(handles, id)) : NULL;
    if (PyErr_Occurred()) return NULL;
    if (!call || !PyTuple_Check(call) || PyTuple_GET_SIZE(call) != 3) return PASS_TO(IN_PYTHON);

    int64_t serial;
    if (!read_int(PyTuple_GET_ITEM(call, 1), &serial) || !mark(core, serial, WAITING)) return NULL;
    OWNED *outer = enter_wait(book, core, PyTuple_GET_ITEM(call, 0), true);
    if (!outer) return NULL;
    OWNED *result = shown_wait(wrapper, args, count, keywords);
    if (!leave_finally(core, outer)) return NULL;
    if (PyDict_DelItem(handles, id) < 0) PyErr_Clear(); /* another thread has waited too */
    return mark(core, serial, RETURNED) ? Py_NewRef(result) : NULL;
}

/* Takes a name, a docstring and the wrapper's fields. With no operation it wraps a wait. */
static PyObject *wrap(PyObject *module, PyObject *args) {
    const char *name, *doc;
    PyObject *wrapper;
    if (!PyArg_ParseTuple(args, "ssO!", &name, &doc, &PyTuple_Type, &wrapper)) return NULL;
    if (!has_count(PyTuple_GET_SIZE(wrapper), WRAPPER_FIELDS, WRAPPER_FIELDS)) return NULL;
    PyObject *operation = FIELD(OPERATION);
    bool is_operation = PyTuple_Check(operation) && PyTuple_GET_SIZE(operation) == OPERATION_FIELDS;
    if (!is_operation && operation != Py_None)
        return PyErr_Format(PyExc_TypeError, "takes an Operation or None");
    /* A function does not own its definition, so that stays for good, and so do its two texts. */
    PyMethodDef *method = PyMem_RawMalloc(sizeof *method);
    if (!method) return PyErr_NoMemory();
    Py_INCREF(PyTuple_GET_ITEM(args, 0));
    Py_INCREF(PyTuple_GET_ITEM(args, 1));
    PyCFunction call = is_operation ? FUNCTION(collective) : FUNCTION(wait_for_work);
    *method = (PyMethodDef){name, call, METH_FASTCALL | METH_KEYWORDS, doc};
    OWNED *function = PyCFunction_New(method, wrapper);
    return function ? PyInstanceMethod_New(function) : NULL;
}

/* ---- The module ---- */

#include "_lines.c"

static PyMethodDef functions[] = {
    {"call_path", FUNCTION(call_path), METH_FASTCALL},
    {"catch_up", FUNCTION(book_catch_up), METH_FASTCALL},
    {"wrap", FUNCTION(wrap), METH_VARARGS},
    {NULL},
};

static PyModuleDef definition = {
    PyModuleDef_HEAD_INIT, .m_name = "_compiled", .m_size = -1, .m_methods = functions,
};

PyMODINIT_FUNC PyInit__compiled(void) {
#define INTERN(name) if (!(names.name = PyUnicode_InternFromString(#name))) return NULL;
    NAMES(INTERN)
#define NAME_ATTRIBUTE(field) \
    if (!(attributes.field.name = PyUnicode_InternFromString(#field))) return NULL;
    ATTRIBUTES(NAME_ATTRIBUTE)
    OWNED *module = PyModule_Create(&definition);
    if (!module || PyModule_AddType(module, &CoreType) < 0) return NULL;
    return add_line_functions(module) ? Py_NewRef(module) : NULL;
}
