//! The collectives and the messages: which array each reads and writes, and what it returns.
//!
//! A call on numbers, or one that has to learn the size of its output, takes more steps. The Python side takes those, and
//! then comes back here with arrays.

use numpy::PyUntypedArrayMethods;
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::types::PyTuple;

use crate::call::{Arguments, Returned};
use crate::comm::Core;
use crate::export::as_numpys;
use crate::numbers::{any_index, index, tag_of};
use crate::op::Op;
use crate::package::{Answers, python};
use crate::rows::{Rows, counted};
use crate::task::Task;

type Object<'py> = Bound<'py, PyAny>;

/// What becomes of a call. The Python side names the first three, and gives a `Call` for the last.
enum Form {
    Blocking,
    Started,
    Persistent,
    Added,
}

/// The base of `zcoll.Comm`, on which a call runs at once. In another form it returns a request, or adds the call to a `Call`.
#[pyclass(frozen, subclass, module = "zcoll._zcoll")]
pub struct Calls {
    #[pyo3(get, name = "_core")]
    core: Py<Core>,
    form: Form,
    /// The form, as the Python side has it.
    #[pyo3(get, name = "_form")]
    given: Py<PyAny>,
}

/// An argument that has been given, even as None.
fn given<'py>(object: &Object<'py>) -> PyResult<Option<Object<'py>>> {
    Ok(Some(object.clone()))
}

/// An input, as an array that has a shape.
fn shaped<'py>(data: &Object<'py>) -> PyResult<Object<'py>> {
    if as_numpys(data).is_some() {
        Ok(data.clone())
    } else {
        python!(data.py(), "zcoll._arrays", "shaped").call1((data,))
    }
}

/// The same for an output.
fn writable<'py>(data: &Object<'py>) -> PyResult<Object<'py>> {
    if as_numpys(data).is_some() {
        Ok(data.clone())
    } else {
        python!(data.py(), "zcoll._arrays", "writable").call1((data,))
    }
}

/// The data of a scatter's root.
fn scattered<'py>(data: &Object<'py>) -> PyResult<Object<'py>> {
    if data.is_none() {
        return Err(PyValueError::new_err("the root has nothing to scatter; only the other ranks may give None"));
    }
    Ok(data.clone())
}

/// The output and the counts of a call of uneven shares, unless either has yet to be learnt, made or returned.
fn ready_room<'a, 'py>(
    out: &'a Option<Object<'py>>,
    counts: &'a Option<Object<'py>>,
    returns_counts: bool,
) -> Option<(&'a Object<'py>, &'a Object<'py>)> {
    out.as_ref().filter(|out| as_numpys(out).is_some() && !returns_counts).zip(counts.as_ref())
}

/// The op for some data, and whether NumPy runs it. There is none for data that has to be put in new arrays first.
fn op_of(op: &Object, data: &Object) -> PyResult<Option<(zcoll::Op, bool)>> {
    static KNOWN: Answers<2, Option<(zcoll::Op, bool)>> = Answers::new();
    let ask = || {
        let answer = python!(op.py(), "zcoll._reductions", "op_of").call1((op, data))?;
        Ok(answer.extract::<Option<(Bound<Op>, bool)>>()?.map(|(op, is_numpys)| (op.get().0.clone(), is_numpys)))
    };
    match as_numpys(data) {
        Some(array) => KNOWN.get([op, array.dtype().as_any()], ask),
        None => ask(),
    }
}

impl Calls {
    fn core(&self) -> &Core {
        self.core.get()
    }

    /// Makes a call in this form.
    #[inline]
    fn make<'py>(
        &self,
        py: Python<'py>,
        arguments: Arguments<'py>,
        returned: Returned<&Object<'py>>,
    ) -> PyResult<Object<'py>> {
        match self.form {
            Form::Blocking => returned.object(py, self.core().run(py, arguments)?),
            Form::Started => Task::of(self.core.bind(py), arguments, returned, true),
            Form::Persistent => Task::of(self.core.bind(py), arguments, returned, false),
            Form::Added => {
                let gives_status = matches!(returned, Returned::Status);
                let array = if let Returned::Array(array) = returned { Some(array) } else { None };
                self.given.bind(py).call_method1("keep", (arguments, array, gives_status))
            }
        }
    }

    /// Leaves a call to a function of the Python side.
    fn in_steps<'py>(
        &self,
        describe: &Object<'py>,
        arguments: impl IntoPyObject<'py, Target = PyTuple>,
    ) -> PyResult<Object<'py>> {
        python!(describe.py(), "zcoll._call", "in_steps").call1((&self.core, &self.given, describe, arguments))
    }

    /// An array that has a shape, as a part of so many rows for each rank.
    fn rows<'py>(&self, array: &Object<'py>, counts: &Object) -> PyResult<Object<'py>> {
        Bound::new(array.py(), Rows::new(array, counted(counts, self.core().size)?)?).map(Bound::into_any)
    }

    /// The parts that this rank sends, from a list of arrays or from one array.
    fn outgoing<'py>(&self, data: &Object<'py>, counts: Option<&Object<'py>>) -> PyResult<Object<'py>> {
        match (as_numpys(data), counts) {
            (Some(_), Some(counts)) => self.rows(data, counts),
            _ => python!(data.py(), "zcoll._uneven", "outgoing").call1((self.core().size, data, counts)),
        }
    }

    /// A gather or an allgather on a rank that receives.
    fn gathering<'py>(
        &self,
        kind: &'static str,
        data: &Object<'py>,
        out: Option<Object<'py>>,
        root: usize,
    ) -> PyResult<Object<'py>> {
        let (py, array) = (data.py(), shaped(data)?);
        let out = out.map_or_else(|| python!(py, "zcoll._arrays", "stack_of").call1((&array, self.core().size)), Ok)?;
        self.make(py, Arguments::new(kind, Some(array), Some(writable(&out)?), root), Returned::Array(&out))
    }

    fn reduction<'py>(
        &self,
        kind: &'static str,
        data: &Object<'py>,
        op: Option<Object<'py>>,
        out: Option<Object<'py>>,
        root: usize,
    ) -> PyResult<Object<'py>> {
        let py = data.py();
        let op = op.as_ref().unwrap_or(pyo3::intern!(py, "sum").as_any());
        let Some((combine, is_numpys)) = op_of(op, data)? else {
            return self.in_steps(python!(py, "zcoll._reductions", "on_new_arrays"), (kind, data, op, out, root));
        };
        let (input, output) = match &out {
            _ if kind == "reduce" && self.core().rank != root => (Some(shaped(data)?), None),
            Some(out) if !out.is(data) => {
                if is_numpys {
                    python!(py, "zcoll._reductions", "check_output").call1((out, data))?;
                }
                (Some(shaped(data)?), Some(writable(out)?))
            }
            _ => (None, Some(writable(data)?)),
        };
        let arguments = Arguments { op: combine, ..Arguments::new(kind, input, output, root) };
        self.make(py, arguments, Returned::Array(out.as_ref().unwrap_or(data)))
    }
}

#[pymethods]
impl Calls {
    #[new]
    #[pyo3(signature = (core, form=None))]
    fn new(py: Python, core: Py<Core>, form: Option<Object>) -> Self {
        let given = form.as_ref().unwrap_or(pyo3::intern!(py, "blocking").as_any());
        let form = match given.extract() {
            Ok("blocking") => Form::Blocking,
            Ok("started") => Form::Started,
            Ok("persistent") => Form::Persistent,
            _ => Form::Added,
        };
        Self { core, form, given: given.clone().unbind() }
    }

    /// Returns when every rank has called it.
    fn barrier<'py>(&self, py: Python<'py>) -> PyResult<Object<'py>> {
        self.make(py, Arguments::new("barrier", None, None, 0), Returned::Nothing)
    }

    /// Copies the root's array into every other rank's, and returns it. For a number, each rank gives one of its type.
    #[pyo3(signature = (data, root=0))]
    fn bcast<'py>(&self, data: &Object<'py>, #[pyo3(from_py_with = index)] root: i64) -> PyResult<Object<'py>> {
        let (py, root) = (data.py(), self.core().rank_in(root, "root")?);
        let (input, output) = if self.core().rank == root {
            (Some(shaped(data)?), None)
        } else if as_numpys(data).is_none() && python!(py, "zcoll._arrays", "is_scalar").call1((data,))?.is_truthy()? {
            return self.in_steps(python!(py, "zcoll._moves", "bcast_number"), (data, root));
        } else {
            (None, Some(writable(data)?))
        };
        self.make(py, Arguments::new("bcast", input, output, root), Returned::Array(data))
    }

    /// Returns every rank's data on the root, along a new first axis or in `out`. The others get None.
    #[pyo3(signature = (data, out=None, root=0))]
    fn gather<'py>(
        &self,
        data: &Object<'py>,
        out: Option<Object<'py>>,
        #[pyo3(from_py_with = index)] root: i64,
    ) -> PyResult<Object<'py>> {
        match self.core().rank_in(root, "root")? {
            root if root == self.core().rank => self.gathering("gather", data, out, root),
            root => self.make(data.py(), Arguments::new("gather", Some(shaped(data)?), None, root), Returned::Nothing),
        }
    }

    /// Returns every rank's data, along a new first axis or in `out`.
    #[pyo3(signature = (data, out=None))]
    fn allgather<'py>(&self, data: &Object<'py>, out: Option<Object<'py>>) -> PyResult<Object<'py>> {
        self.gathering("allgather", data, out, 0)
    }

    /// Returns an equal share of the root's data. Every rank gives `out`, or none does.
    #[pyo3(signature = (data, out=None, root=0))]
    fn scatter<'py>(
        &self,
        data: &Object<'py>,
        out: Option<Object<'py>>,
        #[pyo3(from_py_with = index)] root: i64,
    ) -> PyResult<Object<'py>> {
        let (py, root) = (data.py(), self.core().rank_in(root, "root")?);
        let input = (self.core().rank == root).then(|| shaped(&scattered(data)?));
        match (input.transpose()?, out) {
            (input, None) => self.in_steps(python!(py, "zcoll._moves", "scatter_to_new"), (input, root)),
            (input, Some(out)) => {
                self.make(py, Arguments::new("scatter", input, Some(writable(&out)?), root), Returned::Array(&out))
            }
        }
    }

    /// Sends an equal share of the data to each rank, and returns what they send, in the same shape or in `out`.
    #[pyo3(signature = (data, out=None))]
    fn alltoall<'py>(&self, data: &Object<'py>, out: Option<Object<'py>>) -> PyResult<Object<'py>> {
        let (py, array) = (data.py(), shaped(data)?);
        let out =
            out.map_or_else(|| python!(py, "zcoll._arrays", "like").call1((&array, array.getattr("shape")?)), Ok)?;
        self.make(py, Arguments::new("alltoall", Some(array), Some(writable(&out)?), 0), Returned::Array(&out))
    }

    /// Combines every rank's data, and returns the result. An array gets it in place, unless there is an `out`.
    #[pyo3(signature = (data, op=None, *, out=None), text_signature = "($self, data, op='sum', *, out=None)")]
    fn allreduce<'py>(
        &self,
        data: &Object<'py>,
        #[pyo3(from_py_with = given)] op: Option<Object<'py>>,
        out: Option<Object<'py>>,
    ) -> PyResult<Object<'py>> {
        self.reduction("allreduce", data, op, out, 0)
    }

    /// An allreduce with the result on the root alone. Elsewhere an array is unchanged, and a number gives None.
    #[pyo3(signature = (data, op=None, root=0, *, out=None), text_signature = "($self, data, op='sum', root=0, *, out=None)")]
    fn reduce<'py>(
        &self,
        data: &Object<'py>,
        #[pyo3(from_py_with = given)] op: Option<Object<'py>>,
        #[pyo3(from_py_with = index)] root: i64,
        out: Option<Object<'py>>,
    ) -> PyResult<Object<'py>> {
        self.reduction("reduce", data, op, out, self.core().rank_in(root, "root")?)
    }

    /// An allreduce over this rank and those below it.
    #[pyo3(signature = (data, op=None, *, out=None), text_signature = "($self, data, op='sum', *, out=None)")]
    fn scan<'py>(
        &self,
        data: &Object<'py>,
        #[pyo3(from_py_with = given)] op: Option<Object<'py>>,
        out: Option<Object<'py>>,
    ) -> PyResult<Object<'py>> {
        self.reduction("scan", data, op, out, 0)
    }

    /// An allreduce over the ranks below. On rank 0 an array is unchanged, and a number gives None.
    #[pyo3(signature = (data, op=None, *, out=None), text_signature = "($self, data, op='sum', *, out=None)")]
    fn exscan<'py>(
        &self,
        data: &Object<'py>,
        #[pyo3(from_py_with = given)] op: Option<Object<'py>>,
        out: Option<Object<'py>>,
    ) -> PyResult<Object<'py>> {
        self.reduction("exscan", data, op, out, 0)
    }

    /// Combines every rank's data, and returns this rank's share of the result: an equal one, or `counts[rank]` rows.
    #[pyo3(signature = (data, out=None, op=None, *, counts=None))]
    #[pyo3(text_signature = "($self, data, out=None, op='sum', *, counts=None)")]
    fn reduce_scatter<'py>(
        &self,
        data: &Object<'py>,
        out: Option<Object<'py>>,
        #[pyo3(from_py_with = given)] op: Option<Object<'py>>,
        counts: Option<Object<'py>>,
    ) -> PyResult<Object<'py>> {
        let (py, core, array) = (data.py(), self.core(), shaped(data)?);
        let Some((combine, is_numpys)) = op_of(op.as_ref().unwrap_or(pyo3::intern!(py, "sum").as_any()), &array)?
        else {
            return Err(PyValueError::new_err(
                "for minloc or maxloc, reduce_scatter takes records of a value and an index; give a structured array",
            ));
        };
        let parts = counts.map(|counts| self.rows(&array, &counts)).transpose()?;
        let out = match out {
            Some(out) if is_numpys => {
                python!(py, "zcoll._reductions", "check_output").call1((&out, &array)).map(|_| out)?
            }
            Some(out) => out,
            None => {
                let own = parts.as_ref().and_then(|parts| Some(parts.cast::<Rows>().ok()?.get().counts[core.rank]));
                python!(py, "zcoll._arrays", "room_for_share").call1((&array, core.size, own))?
            }
        };
        let kind = if parts.is_some() { "reduce_scatterv" } else { "reduce_scatter" };
        let arguments = Arguments::new(kind, parts.or(Some(array)), Some(writable(&out)?), 0);
        self.make(py, Arguments { op: combine, ..arguments }, Returned::Array(&out))
    }

    /// Returns this rank's part of the root's data. Every rank gives `out`, or none does.
    #[pyo3(signature = (data, out=None, root=0, *, counts=None))]
    fn scatterv<'py>(
        &self,
        data: &Object<'py>,
        out: Option<Object<'py>>,
        #[pyo3(from_py_with = index)] root: i64,
        counts: Option<Object<'py>>,
    ) -> PyResult<Object<'py>> {
        let (py, root) = (data.py(), self.core().rank_in(root, "root")?);
        let data = (self.core().rank == root).then(|| scattered(data)).transpose()?;
        let Some(out) = out else {
            return self.in_steps(python!(py, "zcoll._uneven", "scatterv_to_new"), (data, counts, root));
        };
        let parts = data.map(|data| self.outgoing(&data, counts.as_ref())).transpose()?;
        self.make(py, Arguments::new("scatterv", parts, Some(writable(&out)?), root), Returned::Array(&out))
    }

    /// Returns every rank's rows, joined or in `out`. Every rank gives `counts`, or none does.
    #[pyo3(signature = (data, out=None, *, counts=None, return_counts=false))]
    fn allgatherv<'py>(
        &self,
        data: &Object<'py>,
        out: Option<Object<'py>>,
        counts: Option<Object<'py>>,
        #[pyo3(from_py_with = Object::is_truthy)] return_counts: bool,
    ) -> PyResult<Object<'py>> {
        let (py, array) = (data.py(), shaped(data)?);
        let Some((whole, counts)) = ready_room(&out, &counts, return_counts) else {
            let arguments = ("allgather", [array], out, counts, 0, return_counts);
            return self.in_steps(python!(py, "zcoll._uneven", "incoming"), arguments);
        };
        self.make(
            py,
            Arguments::new("allgatherv", Some(array), Some(self.rows(whole, counts)?), 0),
            Returned::Array(whole),
        )
    }

    /// Sends a part to each rank, and returns what they send, joined or in `out`.
    ///
    /// Every rank gives `out_counts`, or none does.
    #[pyo3(signature = (data, out=None, *, counts=None, out_counts=None, return_counts=false))]
    fn alltoallv<'py>(
        &self,
        data: &Object<'py>,
        out: Option<Object<'py>>,
        counts: Option<Object<'py>>,
        out_counts: Option<Object<'py>>,
        #[pyo3(from_py_with = Object::is_truthy)] return_counts: bool,
    ) -> PyResult<Object<'py>> {
        let py = data.py();
        let Some((whole, out_counts)) = ready_room(&out, &out_counts, return_counts) else {
            let sent = python!(py, "zcoll._uneven", "outgoing").call1((self.core().size, data, counts))?;
            let arguments = ("alltoall", sent, out, out_counts, 0, return_counts);
            return self.in_steps(python!(py, "zcoll._uneven", "incoming"), arguments);
        };
        let (sent, rooms) = (self.outgoing(data, counts.as_ref())?, self.rows(whole, out_counts)?);
        self.make(py, Arguments::new("alltoallv", Some(sent), Some(rooms), 0), Returned::Array(whole))
    }

    /// Sends a message.
    #[pyo3(signature = (data, dest, tag=0))]
    fn send<'py>(
        &self,
        data: &Object<'py>,
        #[pyo3(from_py_with = index)] dest: i64,
        #[pyo3(from_py_with = any_index)] tag: Option<i64>,
    ) -> PyResult<Object<'py>> {
        let (peer, tag) = (self.core().rank_in(dest, "destination")?, tag_of(tag)?);
        self.make(
            data.py(),
            Arguments { tag, ..Arguments::new("send", Some(shaped(data)?), None, peer) },
            Returned::Nothing,
        )
    }

    /// Receives into `out`, and returns a `Status`. Without `out`, it returns the message as a flat array.
    ///
    /// None takes any source or tag.
    #[pyo3(signature = (out=None, source=None, tag=None))]
    fn recv<'py>(
        &self,
        py: Python<'py>,
        out: Option<Object<'py>>,
        #[pyo3(from_py_with = any_index)] source: Option<i64>,
        #[pyo3(from_py_with = any_index)] tag: Option<i64>,
    ) -> PyResult<Object<'py>> {
        let (source, tag) = (self.core().source_in(source)?, tag_of(tag)?);
        let Some(out) = out else { return self.in_steps(python!(py, "zcoll._messages", "recv_to_new"), (source, tag)) };
        self.make(
            py,
            Arguments { source, tag, ..Arguments::new("recv", None, Some(writable(&out)?), 0) },
            Returned::Status,
        )
    }

    /// A send and a receive at once. Without `out`, it returns what came, as rows like those of the data.
    #[pyo3(signature = (data, dest, out=None, source=None, tag=0))]
    fn sendrecv<'py>(
        &self,
        data: &Object<'py>,
        #[pyo3(from_py_with = index)] dest: i64,
        out: Option<Object<'py>>,
        #[pyo3(from_py_with = any_index)] source: Option<i64>,
        #[pyo3(from_py_with = any_index)] tag: Option<i64>,
    ) -> PyResult<Object<'py>> {
        let (py, core) = (data.py(), self.core());
        let (peer, source, tag) = (core.rank_in(dest, "destination")?, core.source_in(source)?, tag_of(tag)?);
        let Some(out) = out else {
            return self.in_steps(python!(py, "zcoll._messages", "sendrecv_to_new"), (data, peer, source, tag));
        };
        let arguments = Arguments::new("sendrecv", Some(shaped(data)?), Some(writable(&out)?), peer);
        self.make(py, Arguments { source, tag, ..arguments }, Returned::Status)
    }
}
