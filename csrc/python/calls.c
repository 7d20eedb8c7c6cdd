// pyquant._calls: the two calls whose work can take less time than a trip through cffi. Each takes NumPy
// arrays as they are, and returns None for anything unusual or wrong, which Python then checks and explains.
#include <Python.h>
#define NPY_NO_DEPRECATED_API NPY_1_7_API_VERSION
#include <numpy/ndarrayobject.h>

#include "kernels.h"

enum {
    NO_FORMAT = -1,
    LONG_DOT = 1 << 15, // columns that are worth releasing the GIL for
};

typedef struct {
    const void *data;
    size_t length; // in bytes for blocks, or else in floats
    bool is_blocks;
    pq_dtype dtype;
} row_view;

// An array that C can read straight through, or NULL.
static PyArrayObject *plain_array(PyObject *object) {
    PyArrayObject *array = (PyArrayObject *)object;
    const bool is_plain = PyArray_CheckExact(object) && PyArray_NDIM(array) > 0 &&
                          PyArray_IS_C_CONTIGUOUS(array) && PyArray_ISNOTSWAPPED(array);
    return is_plain ? array : NULL;
}

static size_t last_length(PyArrayObject *array) { return PyArray_DIM(array, PyArray_NDIM(array) - 1); }

static size_t row_count(PyArrayObject *array) {
    size_t rows = 1;
    for (int axis = 0; axis < PyArray_NDIM(array) - 1; axis++) rows *= PyArray_DIM(array, axis);
    return rows;
}

static bool find_dtype(PyArrayObject *array, pq_dtype *dtype) {
    const int type = PyArray_TYPE(array);
    *dtype = type == NPY_FLOAT16 ? PQ_FLOAT16 : type == NPY_FLOAT64 ? PQ_FLOAT64 : PQ_FLOAT32;
    return type == NPY_FLOAT32 || type == NPY_FLOAT16 || type == NPY_FLOAT64;
}

static bool view_row(PyObject *object, row_view *row) {
    if (PyBytes_CheckExact(object)) {
        *row = (row_view){PyBytes_AsString(object), PyBytes_Size(object), .is_blocks = true};
        return true;
    }
    PyArrayObject *array = plain_array(object);
    if (!array || row_count(array) != 1) return false;
    *row = (row_view){PyArray_DATA(array), last_length(array), .is_blocks = PyArray_TYPE(array) == NPY_UINT8};
    return row->is_blocks || find_dtype(array, &row->dtype);
}

// Whether `bytes` hold exactly `columns` weights. Block sizes are powers of two, so this needs no division.
static bool holds(int format, size_t bytes, size_t columns) {
    const pq_layout *f = &pq_layouts[format];
    return !(columns & (f->size - 1)) && bytes * f->size == columns * f->bytes;
}

static int row_format(size_t bytes, size_t columns) {
    return holds(PQ_q8_0, bytes, columns) ? PQ_q8_0 : holds(PQ_q8_k, bytes, columns) ? PQ_q8_k : PQ_q8_1;
}

static double dot_rows(int isa, const pq_matrix *a, int b_format, const row_view *b) {
    if (b->is_blocks) return pq_dot(isa, a, &(pq_matrix){b->data, 1, a->columns, b_format, 0});
    return b->dtype == PQ_FLOAT32 ? pq_dot_float(isa, a, b->data)
                                  : pq_dot_converted(isa, a, b->data, b->dtype);
}

// dot(isa, a_format, a, b_format, b). Where b_format is NO_FORMAT, b is floats, or raw bytes whose number
// says which format they are in.
static PyObject *dot(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    (void)module;
    row_view a, b;
    if (count != 5 || !view_row(args[2], &a) || !a.is_blocks || !view_row(args[4], &b)) Py_RETURN_NONE;
    const int isa = (int)PyLong_AsLong(args[0]), format = (int)PyLong_AsLong(args[1]);
    int b_format = (int)PyLong_AsLong(args[3]);
    const pq_layout *f = &pq_layouts[format];
    const pq_matrix row = {a.data, 1, a.length / f->bytes * f->size, format, 0};
    if (b.is_blocks && b_format == NO_FORMAT)
        b_format = a.length == b.length ? format : row_format(b.length, row.columns);
    const bool b_fits = b.is_blocks ? holds(b_format, b.length, row.columns) : b.length == row.columns;
    if (!b_fits || !holds(format, a.length, row.columns)) Py_RETURN_NONE;

    PyThreadState *thread = row.columns >= LONG_DOT ? PyEval_SaveThread() : NULL;
    const double sum = dot_rows(isa, &row, b_format, &b);
    if (thread) PyEval_RestoreThread(thread);
    if (sum != sum) Py_RETURN_NONE; // which is also how pq_dot refuses a pair of formats
    return PyFloat_FromDouble(sum);
}

// linear(isa, x, w, format, packed_lanes, bias, activations, limit): pq_linear on one thread, if that is at
// most `limit` multiplications. `w` is a matrix's bytes, and `bias` may be None.
static PyObject *linear(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    (void)module;
    if (count != 8) Py_RETURN_NONE;
    PyArrayObject *x = plain_array(args[1]), *bytes = plain_array(args[2]), *bias = plain_array(args[5]);
    pq_dtype dtype;
    if (!x || !find_dtype(x, &dtype) || !bytes || PyArray_NDIM(bytes) != 2) Py_RETURN_NONE;
    const int isa = (int)PyLong_AsLong(args[0]), axes = PyArray_NDIM(x);
    const pq_matrix w = {PyArray_DATA(bytes), row_count(bytes), last_length(x), (int)PyLong_AsLong(args[3]),
                         (int)PyLong_AsLong(args[4])};
    const size_t tokens = row_count(x);
    const bool is_small = (double)tokens * (double)(w.rows * w.columns) <= PyFloat_AsDouble(args[7]);
    const bool is_readable = pq_pack_lanes(isa) && (!w.packed_lanes || w.packed_lanes == pq_pack_lanes(isa));
    const bool bias_fits =
        bias ? PyArray_TYPE(bias) == NPY_FLOAT32 && PyArray_NDIM(bias) == 1 && last_length(bias) == w.rows
             : args[5] == Py_None;
    if (!is_small || !is_readable || !bias_fits || !holds(w.format, last_length(bytes), w.columns))
        Py_RETURN_NONE;

    npy_intp shape[NPY_MAXDIMS];
    for (int axis = 0; axis < axes; axis++)
        shape[axis] = axis < axes - 1 ? PyArray_DIM(x, axis) : (npy_intp)w.rows;
    PyObject *y = PyArray_SimpleNew(axes, shape, NPY_FLOAT32);
    if (!y) return NULL;
    const void *floats = PyArray_DATA(x), *start = bias ? PyArray_DATA(bias) : NULL;
    void *out = PyArray_DATA((PyArrayObject *)y);
    const pq_activations activations = (pq_activations)PyLong_AsLong(args[6]);
    PyThreadState *thread = PyEval_SaveThread();
    const int done = pq_linear(isa, &w, floats, dtype, tokens, activations, 0, start, out, 1);
    PyEval_RestoreThread(thread);
    if (done) return y;
    Py_DECREF(y);
    return PyErr_NoMemory();
}

static PyMethodDef functions[] = {
    {"dot", (PyCFunction)(void (*)(void))dot, METH_FASTCALL, NULL},
    {"linear", (PyCFunction)(void (*)(void))linear, METH_FASTCALL, NULL},
    {0},
};

static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "pyquant._calls", .m_size = -1,
                                        .m_methods = functions};

PyMODINIT_FUNC PyInit__calls(void) {
    import_array();
    PyObject *module = PyModule_Create(&definition);
#ifdef Py_GIL_DISABLED
    if (module) PyUnstable_Module_SetGIL(module, Py_MOD_GIL_NOT_USED);
#endif
    return module;
}
