/* What twin.py does, in C. That file defines and documents each call, and the tests hold the two
 * to the same results. There is no policy and no I/O here, and only the stable ABI is used.
 * The macros that return a constant are not: newer headers omit a reference that 3.11 needs. */

#define Py_LIMITED_API 0x030B0000
#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <stddef.h>
#include <string.h>
#include <structmember.h>
#include <time.h>

#define MAX_SUBJECT 256
#define MAX_HEADER_NAME 256
#define MAX_BLOCK 4096
#define MAX_LINE 1024
#define MAX_MESSAGES 256
#define WORTH_COPYING 4096 /* A larger body is written from where it is. */
#define SIZES_ROOM 48      /* Two sizes, with their spaces and a CRLF. */

typedef struct {
    const char *start;
    Py_ssize_t size;
} Span;

/* Tickets and messages are made without a call to their __init__, which would cost more than all
 * the rest. These are the fields that it would set. */
#define TICKET_FIELDS 2
#define MESSAGE_FIELDS 7
static const char *FIELDS[] = {"_parcel", "_key", "subject", "sid",    "reply",
                               "_block",  "data", "size",    "_parsed"};
static PyObject *field_names[TICKET_FIELDS + MESSAGE_FIELDS];
static descrsetfunc set_slot;

static void release(PyObject **objects, int count) {
    for (int i = 0; i < count; i++) Py_CLEAR(objects[i]);
}

static int find_slots(PyObject *type, PyObject **names, PyObject **slots, int count) {
    for (int i = 0; i < count; i++) {
        slots[i] = PyObject_GetAttr(type, names[i]);
        if (slots[i] && Py_IS_TYPE(slots[i], &PyMemberDescr_Type)) continue;
        if (slots[i]) PyErr_Format(PyExc_TypeError, "%R is not a slot of %R", names[i], type);
        release(slots, i + 1);
        return -1;
    }
    return 0;
}

/* Takes over the values, of which any may be NULL after an error. */
static PyObject *new_object(PyObject *type, PyObject **slots, PyObject **values, int count) {
    PyObject *object = PyErr_Occurred() ? NULL : PyType_GenericAlloc((PyTypeObject *)type, 0);
    for (int i = 0; object && i < count; i++)
        if (set_slot(slots[i], object, values[i]) < 0) Py_CLEAR(object);
    release(values, count);
    return object;
}

static void dealloc(PyObject *self, inquiry clear) {
    PyTypeObject *type = Py_TYPE(self);
    PyObject_GC_UnTrack(self);
    clear(self);
    PyObject_GC_Del(self);
    Py_DECREF(type);
}

/* Turn */

typedef struct {
    PyObject_HEAD
    PyObject *clock;
    double ends;
    Py_ssize_t calls;
    unsigned long thread;
} Turn;

static PyObject *perf_counter;

static int read_clock(PyObject *clock, double *now) {
#ifdef CLOCK_MONOTONIC
    struct timespec real; /* Only differences count, and this spares the call and its float. */
    if (clock == perf_counter && clock_gettime(CLOCK_MONOTONIC, &real) == 0) {
        *now = real.tv_sec + real.tv_nsec * 1e-9;
        return 0;
    }
#endif
    PyObject *time = PyObject_CallNoArgs(clock);
    if (!time) return -1;
    *now = PyFloat_AsDouble(time);
    Py_DECREF(time);
    return *now == -1.0 && PyErr_Occurred() ? -1 : 0;
}

static PyObject *turn_start(Turn *self, PyObject *args) {
    PyObject *clock;
    double seconds, now;
    Py_ssize_t calls;
    if (!PyArg_ParseTuple(args, "Odn", &clock, &seconds, &calls)) return NULL;
    if (read_clock(clock, &now) < 0) return NULL;
    PyObject *before = self->clock;
    self->clock = Py_NewRef(clock);
    self->ends = now + seconds;
    self->calls = calls;
    self->thread = PyThread_get_thread_ident();
    Py_XDECREF(before);
    return Py_NewRef(Py_None);
}

static PyObject *turn_has_turn(Turn *self, PyObject *const *Py_UNUSED(args),
                               Py_ssize_t Py_UNUSED(count)) {
    if (self->calls <= 0 || self->thread != PyThread_get_thread_ident())
        return Py_NewRef(Py_False);
    self->calls--;
    double now;
    PyObject *clock = Py_NewRef(self->clock);
    int status = read_clock(clock, &now);
    Py_DECREF(clock);
    return status < 0 ? NULL : PyBool_FromLong(now < self->ends);
}

static int turn_traverse(Turn *self, visitproc visit, void *arg) {
    Py_VISIT(Py_TYPE((PyObject *)self));
    Py_VISIT(self->clock);
    return 0;
}

static int turn_clear(Turn *self) {
    self->calls = 0;
    Py_CLEAR(self->clock);
    return 0;
}

static void turn_dealloc(PyObject *self) { dealloc(self, (inquiry)turn_clear); }

static PyMethodDef turn_methods[] = {
    {"start", (PyCFunction)turn_start, METH_VARARGS, NULL},
    /* Once it is bound, the interpreter calls this kind faster than METH_NOARGS. */
    {"has_turn", (PyCFunction)(void (*)(void))turn_has_turn, METH_FASTCALL, NULL},
    {0},
};
static PyType_Slot turn_slots[] = {
    {Py_tp_dealloc, turn_dealloc}, {Py_tp_traverse, turn_traverse},
    {Py_tp_clear, turn_clear},     {Py_tp_methods, turn_methods},
    {0},
};
static PyType_Spec turn_spec = {"moonlink._speedups.compiled.Turn", sizeof(Turn), 0,
                                Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_GC, turn_slots};

/* Text. Each put returns the new end of the output. One that checks returns NULL to decline. */

enum { IN_SUBJECT = 1, IN_NAME = 2, IN_VALUE = 4 };
static unsigned char allowed[256];

static char *put(char *out, const char *text, Py_ssize_t size) {
    memcpy(out, text, size);
    return out + size;
}

static char *put_size(char *out, Py_ssize_t size) {
    char digits[24], *first = digits + sizeof digits;
    do {
        *--first = '0' + size % 10;
    } while (size /= 10);
    *--first = ' ';
    return put(out, first, digits + sizeof digits - first);
}

static char *put_text(char *out, PyObject *text, int kind, Py_ssize_t room) {
    /* The length comes first, since encoding a long text would keep a copy of it. */
    if (!PyUnicode_CheckExact(text) || PyUnicode_GetLength(text) > room) return NULL;
    Py_ssize_t size;
    const char *chars = PyUnicode_AsUTF8AndSize(text, &size);
    if (!chars) {
        PyErr_Clear(); /* The encoder will say what is wrong with it. */
        return NULL;
    }
    if (size > room || (size == 0 && kind != IN_VALUE)) return NULL;
    for (Py_ssize_t i = 0; i < size; i++) kind &= allowed[(unsigned char)chars[i]];
    return kind ? put(out, chars, size) : NULL;
}

static char *put_subject(char *out, PyObject *subject) {
    *out++ = ' ';
    char *end = put_text(out, subject, IN_SUBJECT, MAX_SUBJECT);
    if (!end || out[0] == '.' || end[-1] == '.') return NULL;
    for (; out + 1 < end; out++)
        if (out[0] == '.' && out[1] == '.') return NULL;
    return end;
}

/* This needs MAX_BLOCK bytes, and four more for the block's end. */
static char *put_headers(char *out, PyObject *headers) {
    if (!PyDict_CheckExact(headers) || PyDict_Size(headers) == 0) return NULL;
    const char *limit = out + MAX_BLOCK;
    PyObject *name, *value;
    Py_ssize_t position = 0;
    out = put(out, "NATS/1.0", 8);
    while (PyDict_Next(headers, &position, &name, &value)) {
        out = put(out, "\r\n", 2);
        if (!(out = put_text(out, name, IN_NAME, Py_MIN(MAX_HEADER_NAME, limit - out)))) return NULL;
        out = put(out, ": ", 2);
        if (!(out = put_text(out, value, IN_VALUE, limit - out))) return NULL;
    }
    return put(out, "\r\n\r\n", 4);
}

/* Frames */

typedef struct {
    PyObject_HEAD
    PyObject *parcel, *ticket_type, *ticket_slots[TICKET_FIELDS];
    PyObject *key, *ticket; /* Of the latest message. */
    PyObject *keys;
    PyObject *large_bodies; /* Each is followed by its offset in the buffer. */
    char *buffer;           /* Everything else. */
    Py_ssize_t used, capacity, size, max_size;
} Frames;

static int frames_traverse(Frames *self, visitproc visit, void *arg) {
    Py_VISIT(Py_TYPE((PyObject *)self));
    Py_VISIT(self->parcel);
    Py_VISIT(self->ticket_type);
    Py_VISIT(self->ticket);
    return 0;
}

static int frames_clear(Frames *self) {
    self->used = self->capacity = self->size = self->max_size = 0;
    PyMem_Free(self->buffer);
    self->buffer = NULL;
    Py_CLEAR(self->keys);
    Py_CLEAR(self->large_bodies);
    Py_CLEAR(self->key);
    Py_CLEAR(self->ticket);
    Py_CLEAR(self->parcel);
    return 0;
}

static void frames_dealloc(Frames *self) {
    PyObject *kept[] = {self->ticket_type, self->ticket_slots[0], self->ticket_slots[1]};
    dealloc((PyObject *)self, (inquiry)frames_clear);
    release(kept, 3);
}

static PyObject *frames_new(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(keywords)) {
    PyObject *parcel, *ticket_type;
    Py_ssize_t max_size;
    if (!PyArg_ParseTuple(args, "OO!n", &parcel, &PyType_Type, &ticket_type, &max_size)) return NULL;
    Frames *self = (Frames *)PyType_GenericAlloc(type, 0);
    if (!self) return NULL;
    self->parcel = Py_NewRef(parcel);
    self->ticket_type = Py_NewRef(ticket_type);
    self->max_size = max_size;
    if (find_slots(ticket_type, field_names, self->ticket_slots, TICKET_FIELDS) < 0 ||
        !(self->keys = PyList_New(0)) || !(self->large_bodies = PyList_New(0)))
        Py_CLEAR(self);
    return (PyObject *)self;
}

static Py_ssize_t frames_length(Frames *self) { return self->keys ? PyList_Size(self->keys) : 0; }

static Span span_of(PyObject *bytes) { return (Span){PyBytes_AsString(bytes), Py_SIZE(bytes)}; }

static int reserve(Frames *self, Py_ssize_t size) {
    if (size <= self->capacity - self->used) return 0;
    Py_ssize_t needed = self->used + size;
    Py_ssize_t capacity = Py_MAX(needed, Py_MIN(8 * needed, self->max_size));
    char *buffer = PyMem_Realloc(self->buffer, capacity);
    if (!buffer) {
        PyErr_NoMemory();
        return -1;
    }
    self->buffer = buffer;
    self->capacity = capacity;
    return 0;
}

/* Note the key, and a large body that belongs at this offset. It does both or neither. */
static int note_message(Frames *self, PyObject *key, PyObject *large_body, Py_ssize_t offset) {
    if (!large_body) return PyList_Append(self->keys, key);
    Py_ssize_t before = PyList_Size(self->large_bodies);
    PyObject *number = PyLong_FromSsize_t(offset);
    int failed = !number || PyList_Append(self->large_bodies, large_body) < 0 ||
                 PyList_Append(self->large_bodies, number) < 0 || PyList_Append(self->keys, key) < 0;
    Py_XDECREF(number);
    if (failed) PyList_SetSlice(self->large_bodies, before, before + 2, NULL);
    return -failed;
}

/* The head is "PUB subject", with any reply subject, behind a CRLF. It may have to serve as key. */
static PyObject *append(Frames *self, PyObject *key, Span head, Span block, PyObject *body_object) {
    Span body = span_of(body_object);
    char sizes[SIZES_ROOM], *end = block.size ? put_size(sizes, block.size) : sizes;
    end = put(put_size(end, block.size + body.size), "\r\n", 2);
    Py_ssize_t before_body = (block.size > 0) + head.size - 2 + (end - sizes) + block.size;
    Py_ssize_t size = before_body + body.size + 2;
    if (self->size + size > self->max_size) return Py_NewRef(Py_None);

    key = key ? Py_NewRef(key) : PyBytes_FromStringAndSize(head.start, head.size);
    if (!key) return NULL;
    PyObject *ticket;
    if (key == self->key) {
        ticket = Py_NewRef(self->ticket);
    } else {
        PyObject *values[] = {Py_NewRef(self->parcel), Py_NewRef(key)};
        ticket = new_object(self->ticket_type, self->ticket_slots, values, TICKET_FIELDS);
    }
    int is_large = body.size > WORTH_COPYING;
    PyObject *result = NULL;
    if (!ticket) goto done;
    /* Making the ticket may have run a finalizer that used this batch. Nothing below can. */
    if (self->size + size > self->max_size) {
        result = Py_NewRef(Py_None);
        goto done;
    }
    if (reserve(self, is_large ? before_body + 2 : size) < 0 ||
        note_message(self, key, is_large ? body_object : NULL, self->used + before_body) < 0)
        goto done;

    char *out = put(self->buffer + self->used, "H", block.size > 0);
    out = put(put(out, head.start + 2, head.size - 2), sizes, end - sizes);
    out = put(put(out, block.start, block.size), body.start, is_large ? 0 : body.size);
    self->used = put(out, "\r\n", 2) - self->buffer;
    self->size += size;
    result = Py_NewRef(ticket);
    PyObject *former_key = self->key, *former_ticket = self->ticket;
    self->key = key, self->ticket = ticket;
    key = former_key, ticket = former_ticket;
done:
    Py_XDECREF(key);
    Py_XDECREF(ticket);
    return result;
}

static PyObject *frames_add(Frames *self, PyObject *const *args, Py_ssize_t count) {
    if (count != 3 || !PyBytes_Check(args[0]) || !PyBytes_Check(args[1]) ||
        !PyBytes_Check(args[2]) || PyBytes_Size(args[0]) < 2)
        return PyErr_Format(PyExc_TypeError, "add() takes a head, a block and a body, as bytes");
    return append(self, args[0], span_of(args[0]), span_of(args[1]), args[2]);
}

static PyObject *frames_check_and_add(Frames *self, PyObject *const *args, Py_ssize_t count) {
    if (count != 4) return PyErr_Format(PyExc_TypeError, "check_and_add() takes 4 arguments");
    PyObject *subject = args[0], *data = args[1], *reply = args[2], *headers = args[3];
    char head[5 + 2 * (1 + MAX_SUBJECT)], block[MAX_BLOCK + 4], *end, *block_end = block;
    if (!PyBytes_CheckExact(data) || !(end = put_subject(put(head, "\r\nPUB", 5), subject)) ||
        (reply != Py_None && !(end = put_subject(end, reply))) ||
        (headers != Py_None && !(block_end = put_headers(block, headers))))
        return Py_NewRef(Py_None);
    PyObject *key = reply == Py_None ? subject : NULL;
    return append(self, key, (Span){head, end - head}, (Span){block, block_end - block}, data);
}

static PyObject *frames_close(Frames *self, PyObject *Py_UNUSED(unused)) {
    if (!self->keys) return Py_BuildValue("[][]");
    /* Making a list or a tuple may run a finalizer, so the state is taken out first. */
    PyObject *keys = Py_NewRef(self->keys), *large_bodies = Py_NewRef(self->large_bodies);
    char *buffer = self->buffer;
    Py_ssize_t used = self->used, start = 0, count = PyList_Size(large_bodies);
    self->buffer = NULL;
    frames_clear(self);

    PyObject *parts = PyList_New(used ? count + 1 : 0);
    for (Py_ssize_t i = 0; parts && used && i <= count; i += 2) {
        Py_ssize_t end = used;
        if (i < count) {
            end = PyLong_AsSsize_t(PyList_GetItem(large_bodies, i + 1));
            PyList_SetItem(parts, i + 1, Py_NewRef(PyList_GetItem(large_bodies, i)));
        }
        PyObject *part = PyBytes_FromStringAndSize(buffer + start, end - start);
        if (!part || PyList_SetItem(parts, i, part) < 0) Py_CLEAR(parts);
        start = end;
    }
    PyMem_Free(buffer);
    Py_DECREF(large_bodies);
    return Py_BuildValue("NN", parts, keys);
}

static PyMethodDef frames_methods[] = {
    {"add", (PyCFunction)(void (*)(void))frames_add, METH_FASTCALL, NULL},
    {"check_and_add", (PyCFunction)(void (*)(void))frames_check_and_add, METH_FASTCALL, NULL},
    {"close", (PyCFunction)frames_close, METH_NOARGS, NULL},
    {"__class_getitem__", Py_GenericAlias, METH_O | METH_CLASS, NULL},
    {0},
};
static PyMemberDef frames_members[] = {
    {"size", T_PYSSIZET, offsetof(Frames, size), READONLY, NULL},
    {0},
};
static PyType_Slot frames_slots[] = {
    {Py_tp_new, frames_new},           {Py_tp_dealloc, frames_dealloc},
    {Py_tp_traverse, frames_traverse}, {Py_tp_clear, frames_clear},
    {Py_tp_methods, frames_methods},   {Py_tp_members, frames_members},
    {Py_sq_length, frames_length},     {0},
};
static PyType_Spec frames_spec = {"moonlink._speedups.compiled.Frames", sizeof(Frames), 0,
                                  Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_GC, frames_slots};

/* Splitting */

/* Cut a line at single spaces, and return the number of words, or 0 to decline. */
static int split_words(const char *next, const char *end, Span *words, int most) {
    for (int count = 0; count < most; next++) {
        const char *start = next;
        while (next < end && (unsigned char)*next > ' ') next++;
        if (next == start) break;
        words[count++] = (Span){start, next - start};
        if (next == end) return count;
        if (*next != ' ') break;
    }
    return 0;
}

static Py_ssize_t parse_size(Span word) {
    Py_ssize_t size = 0;
    if (word.size > 9) return -1;
    for (Py_ssize_t i = 0; i < word.size; i++) {
        if (word.start[i] < '0' || word.start[i] > '9') return -1;
        size = size * 10 + (word.start[i] - '0');
    }
    return size;
}

static PyObject *text_of(Span word) {
    return PyErr_Occurred() ? NULL : PyUnicode_DecodeUTF8(word.start, word.size, "surrogateescape");
}

static PyObject *split_messages(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *input, *type;
    Py_ssize_t position, max_size;
    if (!PyArg_ParseTuple(args, "SnnO!", &input, &position, &max_size, &PyType_Type, &type))
        return NULL;
    Span data = span_of(input);
    PyObject *slots[MESSAGE_FIELDS];
    if (find_slots(type, field_names + TICKET_FIELDS, slots, MESSAGE_FIELDS) < 0) return NULL;
    PyObject *messages = PyList_New(0);
    for (int n = 0; messages && n < MAX_MESSAGES && 0 <= position && position < data.size; n++) {
        /* MSG <subject> <sid> [reply] <size>, or HMSG with the header's size before that. */
        const char *line = data.start + position;
        const char *end = memchr(line, '\n', Py_MIN(data.size - position, MAX_LINE));
        if (!end || end - line < 6 || end[-1] != '\r') break;
        int has_block = line[0] == 'H';
        if (memcmp(line + has_block, "MSG ", 4)) break;
        Span words[5];
        int count = split_words(line + has_block + 4, end - 1, words, 4 + has_block);
        int names = count - 1 - has_block;
        if (names < 2) break;
        Py_ssize_t size = parse_size(words[count - 1]);
        Py_ssize_t block_size = has_block ? parse_size(words[names]) : 0;
        const char *block = end + 1;
        if (block_size < 0 || size < block_size || size > max_size ||
            size + 2 > data.start + data.size - block || memcmp(block + size, "\r\n", 2))
            break;

        PyObject *values[MESSAGE_FIELDS];
        values[0] = text_of(words[0]);
        values[1] = text_of(words[1]);
        values[2] = names == 3 ? text_of(words[2]) : Py_NewRef(Py_None);
        values[3] = PyBytes_FromStringAndSize(block, block_size);
        values[4] = PyBytes_FromStringAndSize(block + block_size, size - block_size);
        values[5] = PyLong_FromSsize_t(size);
        values[6] = Py_NewRef(Py_None);
        PyObject *message = new_object(type, slots, values, MESSAGE_FIELDS);
        if (!message || PyList_Append(messages, message) < 0) Py_CLEAR(messages);
        Py_XDECREF(message);
        position = block + size + 2 - data.start;
    }
    release(slots, MESSAGE_FIELDS);
    return Py_BuildValue("Nn", messages, position);
}

/* The module */

static PyMethodDef functions[] = {{"split_messages", split_messages, METH_VARARGS, NULL}, {0}};
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "moonlink._speedups.compiled",
                                 .m_size = -1, .m_methods = functions};

static int add_type(PyObject *module, PyType_Spec *spec) {
    PyObject *type = PyType_FromSpec(spec);
    int status = type ? PyModule_AddType(module, (PyTypeObject *)type) : -1;
    Py_XDECREF(type);
    return status;
}

PyMODINIT_FUNC PyInit_compiled(void) {
    set_slot = (descrsetfunc)PyType_GetSlot(&PyMemberDescr_Type, Py_tp_descr_set);
    allowed[' '] = IN_VALUE;
    for (int c = '!'; c <= '~'; c++)
        allowed[c] = IN_VALUE | (c == ':' ? 0 : IN_NAME) | (c == '*' || c == '>' ? 0 : IN_SUBJECT);
    for (int i = 0; i < TICKET_FIELDS + MESSAGE_FIELDS; i++)
        if (!(field_names[i] = PyUnicode_InternFromString(FIELDS[i]))) return NULL;
    PyObject *time = PyImport_ImportModule("time");
    perf_counter = time ? PyObject_GetAttrString(time, "perf_counter") : NULL;
    Py_XDECREF(time);
    if (!perf_counter) return NULL;
    PyObject *module = PyModule_Create(&definition);
    if (module && (add_type(module, &turn_spec) < 0 || add_type(module, &frames_spec) < 0))
        Py_CLEAR(module);
    return module;
}
