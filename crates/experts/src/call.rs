//! [`Call`]: dispatch, combine, and the backward of each.
//!
//! They are two movements. *Spreading* takes each token to the rows of its experts. *Collecting*
//! sums those rows where they are, and then the ranks' sums where the token is, in order of rank.

use tensorweir_memory::device::{Dots, Fan, Groups, Rows};
use tensorweir_memory::{Error, Result, Stream};
use tensorweir_transfer::{DType, Tensor};

use crate::geometry::check_shape;
use crate::post::{Heading, Needs, Step};
use crate::round::{Arrival, Consignment, Round, Share};
use crate::route::{Placement, Plan, Sorted};
use crate::{Exchange, Route, numbers};

/// Makes a contiguous tensor of this shape and dtype on the stream's device, for a result.
pub type Allocate<'a> = dyn FnMut(&[usize], &DType) -> Result<Tensor> + 'a;

/// What a dispatch brought.
#[derive(Debug)]
pub struct Routed {
    /// `[rows, hidden]`, ordered by local expert, source rank, token and slot.
    pub tokens: Tensor,
    /// What the later calls for this dispatch need.
    pub route: Route,
}

/// What came back to the tokens.
#[derive(Debug)]
pub struct Returned {
    /// `[tokens, hidden]`.
    pub rows: Tensor,
    /// `[tokens, top_k]` in fp32, if values were given for the rows; zero in unused slots.
    pub slots: Option<Tensor>,
    /// The gradients that any rank wants of this call.
    pub needs: Needs,
}

/// The gradients of a combine.
#[derive(Debug)]
pub struct Spread {
    /// That of the experts' output.
    pub rows: Tensor,
    /// `[rows]` in fp32, if the experts' output was given: that of each row's weight.
    pub weights: Option<Tensor>,
}

/// One call of an exchange, which every rank must make.
///
/// It is ordered after the work on its stream, and its results are ready for later work there. It
/// waits for the stream at most once. If an argument is wrong on any rank, it fails on all of them
/// and the exchange can be used again.
#[must_use]
pub struct Call<'a> {
    exchange: &'a Exchange,
    stream: &'a mut Stream,
    allocate: Option<&'a mut Allocate<'a>>,
    needs: Needs,
    weighted: bool,
}

/// A call under way.
struct Work<'r, 'a> {
    round: Round<'r>,
    exchange: &'a Exchange,
    allocate: Option<&'a mut Allocate<'a>>,
}

impl<'a> Call<'a> {
    pub(crate) fn new(exchange: &'a Exchange, stream: &'a mut Stream) -> Self {
        Self { exchange, stream, allocate: None, needs: Needs::default(), weighted: true }
    }

    /// Takes results from here, and not from the pool or the device's driver.
    pub fn allocate_with(self, allocate: &'a mut Allocate<'a>) -> Self {
        Self { allocate: Some(allocate), ..self }
    }

    /// Tells the other ranks which gradients this one will want.
    pub fn needing(self, needs: Needs) -> Self {
        Self { needs, ..self }
    }

    /// With false, a combine or its backward leaves the routing weights out.
    pub fn weighted(self, weighted: bool) -> Self {
        Self { weighted, ..self }
    }

    fn run<R>(self, step: Step, body: impl FnOnce(&mut Work<'_, 'a>) -> Result<R>) -> Result<R> {
        let Self { exchange, stream, allocate, needs, .. } = self;
        let shared = exchange.shared()?;
        shared.take_turn(|state, patience| {
            let (geometry, layer) = (exchange.geometry().clone(), exchange.layer(shared));
            let follows_failure = state.has_failed;
            let heading = Heading { step, geometry, layer, needs, follows_failure, fault: None };
            let round = Round::begin((shared, state), patience, stream, heading)?;
            let mut work = Work { round, exchange, allocate };
            let result = body(&mut work);
            let number = work.round.number;
            let result = work.round.end(result);
            if state.round == number {
                state.has_failed = result.is_err();
            }
            result
        })
    }

    /// Sends each token of `x`, `[tokens, hidden]`, to its experts. `expert_ids` and `weights` are
    /// `[tokens, top_k]`, and an id of -1 leaves its slot unused.
    pub fn dispatch(self, x: &Tensor, expert_ids: &Tensor, weights: &Tensor) -> Result<Routed> {
        self.run(Step::Dispatch, |work| {
            let sorted = work.sort(x, expert_ids, weights);
            let (sorted, needs) = work.round.swap(sorted, |sorted, rank| Consignment {
                letter: sorted.letter(rank),
                rows: Share::Picked(sorted.tokens(rank)),
            })?;
            let plan = sorted.merge(&work.round.letters()?, &work.round.shared.names)?;
            let tokens = work.empty_rows(plan.rows())?;
            let arrivals = work.spread(&tokens, x, &plan, false, None)?;
            let paths = arrivals.iter().map(|arrival| arrival.path).collect();
            let (geometry, Round { shared, number, .. }) = (work.exchange.geometry(), &work.round);
            let (geometry, scope, round) = (geometry.clone(), shared.id, *number);
            Ok(Routed { tokens, route: Route { plan, geometry, scope, round, needs, paths } })
        })
    }

    /// Sums `expert_output`, which is laid out as the dispatch's tokens are, for each token with its
    /// weights. A token that went nowhere gets zeros.
    pub fn combine(self, expert_output: &Tensor, route: &Route) -> Result<Returned> {
        let weighted = self.weighted;
        self.run(Step::Combine { of: route.round, weighted }, |work| {
            work.collect(("expert_output", expert_output), None, route, weighted)
        })
    }

    /// Takes the gradient of a combine's result back to the experts. The weights' gradients need
    /// that combine's `expert_output`, and go on with [`dispatch_backward`](Self::dispatch_backward).
    pub fn combine_backward(
        self,
        gradient: &Tensor,
        route: &Route,
        expert_output: Option<&Tensor>,
    ) -> Result<Spread> {
        let (plan, weighted) = (&route.plan, self.weighted);
        self.run(Step::CombineBackward { of: route.round, weighted }, |work| {
            let mut prepare = || {
                work.admit(route, ("the gradient", gradient), plan.tokens())?;
                if let Some(output) = expert_output {
                    work.check(("expert_output", output), plan.rows())?;
                }
                let rows = work.empty_rows(plan.rows())?;
                let weights =
                    expert_output.map(|_| work.empty(&[plan.rows()], &DType::F32)).transpose()?;
                work.shelve(gradient, Some(&plan.leaving)).map(|()| (plan, rows, weights))
            };
            let prepared = prepare();
            let ((_, rows, weights), _) = work.round.swap(prepared, |(plan, ..), rank| {
                Consignment { letter: Vec::new(), rows: Share::Picked(&plan.sent[rank]) }
            })?;
            let dots = expert_output.zip(weights.as_ref());
            let dots = dots.map(|(with, into)| Dots { with: with.memory(), into: into.memory() });
            work.spread(&rows, gradient, plan, weighted, dots)?;
            Ok(Spread { rows, weights })
        })
    }

    /// Takes the gradient of a dispatch's tokens, and perhaps of their `[rows]` weights, back to where
    /// they came from. All ranks give the weights' gradient, or none does.
    pub fn dispatch_backward(
        self,
        gradient: &Tensor,
        weights_gradient: Option<&Tensor>,
        route: &Route,
    ) -> Result<Returned> {
        let with_weights = weights_gradient.is_some();
        self.run(Step::DispatchBackward { of: route.round, with_weights }, |work| {
            work.collect(("the gradient", gradient), weights_gradient, route, false)
        })
    }

    /// Stands in for a call whose arguments the caller has found wrong, so that every rank fails.
    /// Returns the error for this rank to raise.
    pub fn refuse(self, cause: Error) -> Error {
        let refused = self.run(Step::Dispatch, |work| {
            work.round.swap(Err(cause), |(), _| unreachable!("nothing was prepared"))
        });
        refused.expect_err("a round with a fault fails")
    }
}

type Named<'t> = (&'static str, &'t Tensor);

impl Work<'_, '_> {
    fn empty(&mut self, shape: &[usize], dtype: &DType) -> Result<Tensor> {
        match &mut self.allocate {
            Some(allocate) => allocate(shape, dtype),
            None => {
                Tensor::empty_on(self.round.stream.device(), shape, dtype.clone(), "expert rows")
            }
        }
    }

    fn empty_rows(&mut self, rows: usize) -> Result<Tensor> {
        let geometry = self.exchange.geometry();
        self.empty(&[rows, geometry.hidden], &geometry.dtype)
    }

    fn check_device(&self, (name, tensor): Named<'_>) -> Result<()> {
        let (its, own) = (tensor.memory().device(), self.round.stream.device());
        (its == own).then_some(()).ok_or_else(|| {
            Error::invalid(format_args!("{name} is on {its}, and the call is on {own}"))
        })
    }

    fn check(&self, (name, tensor): Named<'_>, rows: usize) -> Result<()> {
        self.exchange.geometry().check_rows(name, tensor, rows)?;
        self.check_device((name, tensor))
    }

    /// Checks the arguments of a call that follows a route, and has the buffer built.
    fn admit(&mut self, route: &Route, tensor: Named<'_>, rows: usize) -> Result<()> {
        if route.scope != self.round.shared.id || route.geometry != *self.exchange.geometry() {
            return Err(Error::invalid("routed is from an exchange of another scope or geometry"));
        }
        self.check(tensor, rows)?;
        self.round.build()
    }

    /// Puts our tokens' rows where the other ranks can read them, each in its own place.
    fn shelve(&mut self, rows: &Tensor, leaving: Option<&[u32]>) -> Result<()> {
        let (tokens, from) = (rows.shape()[0], rows.memory());
        let needed = if leaving.is_some_and(<[u32]>::is_empty) { 0 } else { tokens };
        let Some(shelf) = self.round.stock(needed)? else { return Ok(()) };
        let Some(leaving) = leaving.filter(|leaving| leaving.len() < tokens) else {
            return self.round.stream.copy(&shelf, from);
        };
        let starts = (0..=leaving.len() as u32).collect();
        let fan = Fan::new(starts, leaving.to_vec(), vec![1.0; leaving.len()])?;
        let groups = Groups { fan: &fan, range: 0..leaving.len(), weighted: false };
        let from = [Rows { memory: from, indices: Some(leaving) }];
        self.round.stream.spread_rows(self.exchange.row, &shelf, &from, groups, None)
    }

    fn sort(&mut self, x: &Tensor, ids: &Tensor, weights: &Tensor) -> Result<Sorted> {
        let (geometry, shared) = (self.exchange.geometry(), self.round.shared);
        let tokens = geometry.count_tokens(x)?;
        self.check_device(("x", x))?;
        for (name, tensor) in [("expert_ids", ids), ("weights", weights)] {
            check_shape(name, tensor, tokens, ("top_k", geometry.top_k))?;
            if !tensor.memory().device().is_host() {
                self.check_device((name, tensor))?;
            }
        }
        self.round.build()?;
        // To learn first which tokens leave would cost a device a second wait.
        let is_on_host = x.memory().device().is_host();
        if !is_on_host {
            self.shelve(x, None)?;
        }
        let [id_bytes, weight_bytes] = self.round.download([ids, weights])?;
        let ids = numbers::ids(&id_bytes, ids.dtype(), geometry.experts, geometry.top_k)?;
        let weights = numbers::floats("weights", &weight_bytes, weights.dtype())?;
        let placement = Placement::new(shared.rank, shared.names.len(), geometry.experts);
        let sorted = Sorted::new(placement, geometry.top_k, ids, weights);
        if is_on_host {
            self.shelve(x, Some(&sorted.leaving))?;
        }
        Ok(sorted)
    }

    /// After the swap: puts `own` rows and the others' in the rows of their experts.
    fn spread<'p>(
        &mut self,
        result: &Tensor,
        own: &Tensor,
        plan: &'p Plan,
        weighted: bool,
        dots: Option<Dots<'_>>,
    ) -> Result<Vec<Arrival<'p>>> {
        let arrivals = self.round.rows(|rank| Share::Picked(&plan.sources[rank].tokens))?;
        let others = plan.placement.others().map(|rank| arrivals[rank].rows());
        let own = Rows { memory: own.memory(), indices: None };
        let from: Vec<_> = std::iter::once(own).chain(others).collect();
        let groups = plan.groups(0..plan.all_tokens(), weighted);
        self.round.stream.spread_rows(self.exchange.row, result.memory(), &from, groups, dots)?;
        Ok(arrivals)
    }

    /// Sums each token's `rows`. `values`, one for each row, go back to their slots.
    fn collect(
        &mut self,
        (name, rows): Named<'_>,
        values: Option<&Tensor>,
        route: &Route,
        weighted: bool,
    ) -> Result<Returned> {
        let (plan, row, tokens) = (&route.plan, self.exchange.row, route.tokens());
        let mut prepare = || {
            self.admit(route, (name, rows), plan.rows())?;
            let result = self.empty_rows(tokens)?;
            let slots = values
                .map(|_| self.empty(&[tokens, route.geometry.top_k], &DType::F32))
                .transpose()?;
            if let Some(shelf) = self.round.stock(plan.all_tokens() - tokens)? {
                let groups = plan.groups(tokens..plan.all_tokens(), weighted);
                self.round.stream.sum_rows(row, &shelf, rows.memory(), groups, [&[], &[]])?;
            }
            let values =
                values.map(|values| self.download_values(values, plan.rows())).transpose()?;
            Ok((values, result, slots))
        };
        let prepared = prepare();
        let pick = |values: &Option<Vec<f32>>, rank| match values {
            Some(values) => plan.pick(values, rank),
            None => Vec::new(),
        };
        let ((values, result, slots), needs) =
            self.round.swap(prepared, |(values, ..), rank| {
                let groups = &plan.sources[rank].groups;
                let rows = Share::Run(groups.start - tokens..groups.end - tokens);
                Consignment { letter: pick(values, rank), rows }
            })?;
        let mut letters = values.is_some().then(|| self.round.letters()).transpose()?;
        let arrivals = self.round.rows(|rank| Share::Run(0..plan.sent[rank].len()))?;

        let own = plan.placement.rank;
        let addends = |ranks: std::ops::Range<usize>| -> Vec<_> {
            let addend =
                |rank: usize| Rows { indices: Some(&plan.sent[rank]), ..arrivals[rank].rows() };
            ranks.filter(|&rank| !plan.sent[rank].is_empty()).map(addend).collect()
        };
        let (before, after) = (addends(0..own), addends(own + 1..arrivals.len()));
        let groups = plan.groups(0..tokens, weighted);
        self.round.stream.sum_rows(
            row,
            result.memory(),
            rows.memory(),
            groups,
            [&before, &after],
        )?;

        if let Some((letters, tensor)) = letters.as_mut().zip(slots.as_ref()) {
            letters[own] = pick(&values, own);
            self.round
                .stream
                .upload(tensor.memory(), bytemuck::cast_slice(&plan.unpick(letters)))?;
        }
        Ok(Returned { rows: result, slots, needs })
    }

    fn download_values(&mut self, values: &Tensor, rows: usize) -> Result<Vec<f32>> {
        let name = "the weights' gradient";
        if values.shape() != [rows] {
            let shape = values.shape();
            return Err(Error::invalid(format_args!("{name} has shape {shape:?}, not [{rows}]")));
        }
        self.check_device((name, values))?;
        let [bytes] = self.round.download([values])?;
        numbers::floats(name, &bytes, values.dtype())
    }
}
