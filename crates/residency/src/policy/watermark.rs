//! The watermark: how much of the budget is kept in use. Stalls lower it, and calm raises it.

use tensorweir_memory::settings::Watermarks;

const STEP_PERCENT: u8 = 5;
/// Either of these, without a true stall, is a calm.
const CALM_TASKS: u64 = 256;
const CALM_BUDGETS: u64 = 4;

#[derive(Debug)]
pub(super) struct Watermark {
    bounds: Watermarks,
    budget_bytes: u64,
    percent: u8,
    level_bytes: u64,
    calm_tasks: u64,
    calm_bytes: u64,
}

impl Watermark {
    pub(super) fn new(bounds: Watermarks, budget_bytes: u64) -> Self {
        let mut mark =
            Self { bounds, budget_bytes, percent: 0, level_bytes: 0, calm_tasks: 0, calm_bytes: 0 };
        mark.move_to(bounds.upper());
        mark
    }

    fn move_to(&mut self, percent: u8) {
        self.percent = percent.clamp(self.bounds.lower(), self.bounds.upper());
        self.level_bytes = (u128::from(self.budget_bytes) * u128::from(self.percent) / 100) as u64;
        (self.calm_tasks, self.calm_bytes) = (0, 0);
    }

    pub(super) fn percent(&self) -> u8 {
        self.percent
    }

    pub(super) fn level_bytes(&self) -> u64 {
        self.level_bytes
    }

    pub(super) fn note_stall(&mut self) {
        self.move_to(self.percent.saturating_sub(STEP_PERCENT));
    }

    pub(super) fn note_task(&mut self, len_bytes: u64) {
        if self.percent < self.bounds.upper() {
            self.calm_tasks += 1;
            self.calm_bytes += len_bytes;
            if self.calm_tasks >= CALM_TASKS || self.calm_bytes / CALM_BUDGETS >= self.budget_bytes
            {
                self.move_to(self.percent + STEP_PERCENT);
            }
        }
    }
}
