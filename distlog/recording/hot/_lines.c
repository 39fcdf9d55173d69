/* What runs for each event and log line. _compiled.c includes this, and its rules hold here. */

#include <math.h>
#include <string.h>
#include <unistd.h>

#define LINE_NAMES(X) X(_append) X(_later) X(_note_torn) X(may_be_in) X(time_ns) X(write)
static struct { LINE_NAMES(DECLARE_NAME) } line_names;

/* Those of a Spool, its lane and its Secrets. */
#define LINE_ATTRIBUTES(X) \
    X(_bulk) X(_encoded) X(_last_seq) X(_later) X(fd) X(position) X(room) X(secrets)
static struct { LINE_ATTRIBUTES(DECLARE_ATTRIBUTE) } fields;

/* ---- Where a log line comes from, as in logs/origins.py ---- */

static PyObject *has_caller(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    int64_t left;
    if (!has_count(count, 4, 4) || !read_int(args[3], &left)) return NULL;
    PyObject *start = args[0], *codes = args[1], *hook = args[2];
    if ((!is_none(start) && !PyFrame_Check(start)) || !PyDict_Check(codes))
        return PyErr_Format(PyExc_TypeError, "takes a frame and a dict");
    OWNED *frame = is_none(start) ? NULL : Py_NewRef(start);
    for (; frame && left > 0; left--) {
        OWNED *code = (PyObject *)PyFrame_GetCode((PyFrameObject *)frame);
        OWNED *id = PyLong_FromVoidPtr(code);
        int is_known = id ? PyDict_Contains(codes, id) : -1;
        if (is_known < 0) return NULL;
        if (is_known || code == hook) Py_RETURN_TRUE;
        Py_SETREF(frame, (PyObject *)PyFrame_GetBack((PyFrameObject *)frame));
    }
    return PyErr_Occurred() ? NULL : Py_NewRef(Py_False);
}

/* ---- An event or a log line, as in lines.py and store/spool.py ---- */

/* The items of the tools in lines.py. */
enum { SPOOLS, SECRETS, CLEAN_OUTLINES, ENCODE, TOOLS };
/* The content is a line's kind and data. Its envelope has five names and three numbers. */
enum { MAX_CONTENT_BYTES = 4096, MAX_ENVELOPE_BYTES = 128 };

typedef struct {
    PyObject *kind, *data, *step;
} Event;

static bool add_to_attribute(PyObject *owner, Attribute *wanted, int64_t amount) {
    int64_t value;
    if (!read_int_attribute(owner, wanted, &value)) return false;
    OWNED *sum = PyLong_FromLongLong(value + amount);
    return sum && set(owner, wanted, sum);
}

static bool is_plain(PyObject *data) {
    PyObject *value;
    for (Py_ssize_t at = 0; PyDict_CheckExact(data) && PyDict_Next(data, &at, NULL, &value);) {
        bool is_finite = PyFloat_CheckExact(value) && isfinite(PyFloat_AS_DOUBLE(value));
        bool is_whole = PyLong_CheckExact(value) || PyBool_Check(value);
        if (!is_finite && !is_whole && !PyUnicode_CheckExact(value) && value != Py_None)
            return false;
    }
    return true;
}

static char *put(char *at, const char *text, size_t size) {
    return (char *)memcpy(at, text, size) + size;
}

static char *put_number(char *at, int64_t number) {
    char digits[20], *first = digits + sizeof digits;
    uint64_t rest = number < 0 ? -(uint64_t)number : (uint64_t)number;
    do *--first = (char)('0' + rest % 10);
    while (rest /= 10);
    if (number < 0) *at++ = '-';
    return put(at, first, digits + sizeof digits - first);
}

/* Returns NULL with no error for a value that JSON cannot hold. */
static PyObject *to_json(PyObject *const *tools, PyObject *value) {
    OWNED *text = PyObject_CallOneArg(tools[ENCODE], value);
    if (!text) leave_to_python();
    return text && PyBytes_CheckExact(text) ? Py_NewRef(text) : NULL;
}

/* Encodes a Line of events/codec.py. It returns NULL with no error for one that is unusual. */
static PyObject *encode(PyObject *const *tools, int64_t seq, Event event) {
    int is_huge = 0;
    int64_t ns, step = 0;
    if (PyLong_CheckExact(event.step)) step = PyLong_AsLongLongAndOverflow(event.step, &is_huge);
    else if (event.step != Py_None) return NULL;
    OWNED *kind = is_huge ? NULL : to_json(tools, event.kind);
    OWNED *data = kind ? to_json(tools, event.data) : NULL;
    if (!data || PyBytes_GET_SIZE(kind) + PyBytes_GET_SIZE(data) > MAX_CONTENT_BYTES) return NULL;
    OWNED *now = PyObject_CallMethodNoArgs(tools[SPOOLS], line_names.time_ns);
    if (!read_int(now, &ns)) return NULL;

    char line[MAX_CONTENT_BYTES + MAX_ENVELOPE_BYTES];
    char *at = put_number(stpcpy(line, "{\"seq\":"), seq);
    at = put_number(stpcpy(at, ",\"us\":"), ns / 1000);
    at = put(stpcpy(at, ",\"kind\":"), PyBytes_AS_STRING(kind), PyBytes_GET_SIZE(kind));
    at = put(stpcpy(at, ",\"data\":"), PyBytes_AS_STRING(data), PyBytes_GET_SIZE(data));
    if (event.step != Py_None) at = put_number(stpcpy(at, ",\"step\":"), step);
    return PyBytes_FromStringAndSize(line, stpcpy(at, "}\n") - line);
}

/* Tells whether `Secrets.may_be_in` would pass the line with no closer look. */
static bool is_known_clean(PyObject *const *tools, PyObject *secrets, PyObject *text) {
    OWNED *noted = PyObject_GetAttr(tools[SECRETS], line_names._later);
    OWNED *known = noted ? get(secrets, &fields._later) : NULL;
    OWNED *values = known ? get(secrets, &fields._encoded) : NULL;
    if (!values || noted != known || !PyList_CheckExact(values)) return false;
    const char *bytes = PyBytes_AS_STRING(text);
    Py_ssize_t size = PyBytes_GET_SIZE(text);
    for (Py_ssize_t index = 0; index < PyList_GET_SIZE(values); index++) {
        PyObject *value = PyList_GET_ITEM(values, index);
        if (!PyBytes_CheckExact(value)) return false;
        if (memmem(bytes, size, PyBytes_AS_STRING(value), PyBytes_GET_SIZE(value))) return false;
    }
    OWNED *outline = PyBytes_FromStringAndSize(NULL, size);
    if (!outline) return false;
    char *zeroed = PyBytes_AS_STRING(outline);
    for (Py_ssize_t at = 0; at < size; at++)
        zeroed[at] = bytes[at] >= '0' && bytes[at] <= '9' ? '0' : bytes[at];
    return PySet_Contains(tools[CLEAN_OUTLINES], outline) == 1;
}

static bool is_clean(PyObject *const *tools, PyObject *spool, PyObject *text) {
    OWNED *secrets = get(spool, &fields.secrets);
    if (secrets && is_known_clean(tools, secrets, text)) return true;
    if (PyErr_Occurred()) return false;
    OWNED *may_hold = PyObject_CallMethodOneArg(secrets, line_names.may_be_in, text);
    return may_hold == Py_False;
}

/* Tells whether the lane has room, and its position shows that the descriptor is still ours. */
static bool is_ready(PyObject *lane, int64_t *fd) {
    int64_t found, position, room;
    if (!read_int_attribute(lane, &fields.fd, fd)) return false;
    Py_BEGIN_ALLOW_THREADS
    found = lseek((int)*fd, 0, SEEK_CUR);
    Py_END_ALLOW_THREADS
    if (found < 0 || !read_int_attribute(lane, &fields.position, &position)) return false;
    return found == position && read_int_attribute(lane, &fields.room, &room) && room > 0;
}

/* Where it returns false with no error, it has changed nothing. */
static bool write_plain(PyObject *const *tools, PyObject *spool, Event event) {
    int64_t before, last, fd, size;
    if (!read_int_attribute(spool, &fields._last_seq, &before)) return false;
    OWNED *text = encode(tools, before + 1, event);
    if (!text || !is_clean(tools, spool, text)) return false;
    OWNED *lane = get(spool, &fields._bulk);
    if (!lane || !is_ready(lane, &fd)) return false;

    /* The number is taken last, unless a thread or a signal handler has taken it meanwhile.
     * No handler runs between here and the write, so none can leave a gap. */
    if (!read_int_attribute(spool, &fields._last_seq, &last) || last != before) return false;
    OWNED *seq = PyLong_FromLongLong(before + 1);
    if (!seq || !set(spool, &fields._last_seq, seq)) return false;
    Py_BEGIN_ALLOW_THREADS
    size = write((int)fd, PyBytes_AS_STRING(text), PyBytes_GET_SIZE(text));
    Py_END_ALLOW_THREADS

    if (size < 0) { /* Python tries again, and counts the event if that fails too */
        PyObject *arguments[] = {spool, lane, text, seq};
        OWNED *result = PyObject_VectorcallMethod(line_names._append, arguments, 4, NULL);
        return result != NULL;
    }
    if (!add_to_attribute(lane, &fields.room, -size)) return false;
    if (!add_to_attribute(lane, &fields.position, size)) return false;
    if (size == PyBytes_GET_SIZE(text)) return true;
    OWNED *result = PyObject_CallMethodObjArgs(spool, line_names._note_torn, lane, seq, NULL);
    return result != NULL;
}

static PyObject *write_line(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    if (!has_count(count, 5, 5)) return NULL;
    if (!PyTuple_CheckExact(args[0]) || PyTuple_GET_SIZE(args[0]) != TOOLS)
        return PyErr_Format(PyExc_TypeError, "the tools must be a tuple of %d", TOOLS);
    PyObject *spool = args[1];
    Event event = {.kind = args[2], .data = args[3], .step = args[4]};
    bool plain = is_plain(event.data);
    if (plain && write_plain(PySequence_Fast_ITEMS(args[0]), spool, event)) Py_RETURN_NONE;
    if (PyErr_Occurred()) return NULL;
    PyObject *arguments[] = {spool, event.kind, event.data, event.step, plain ? Py_True : Py_False};
    OWNED *seq = PyObject_VectorcallMethod(line_names.write, arguments, 5, NULL);
    return none_if(seq);
}

static bool add_line_functions(PyObject *module) {
    static PyMethodDef functions[] = {
        {"has_caller", FUNCTION(has_caller), METH_FASTCALL},
        {"write_line", FUNCTION(write_line), METH_FASTCALL},
        {NULL},
    };
#define INTERN_LINE_NAME(name) \
    if (!(line_names.name = PyUnicode_InternFromString(#name))) return false;
    LINE_NAMES(INTERN_LINE_NAME)
#define INTERN_FIELD(field) \
    if (!(fields.field.name = PyUnicode_InternFromString(#field))) return false;
    LINE_ATTRIBUTES(INTERN_FIELD)
    return PyModule_AddFunctions(module, functions) == 0;
}
