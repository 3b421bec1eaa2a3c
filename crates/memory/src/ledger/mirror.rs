//! The ledger's copy on this process's board, and reading such a copy back.
//!
//! An account has one row, and each of its holders another. They are written under the account's lock.

use std::collections::BTreeMap;

use super::{Resource, Usage, UsageRow, largest_first};
use crate::status::{Board, MAX_ACCOUNTS, Row};

/// So that one account cannot take all the rows.
const MAX_LISTED: usize = 1024;
/// Stands for the holders that have no row.
const UNLISTED: &str = "(others)";

/// One account's rows.
#[derive(Debug, Default)]
pub(super) struct Mirror {
    /// `None` if the board has no room for the account.
    account: Option<(&'static Board, Row)>,
    taken: usize,
    spare: Vec<Row>,
}

impl Mirror {
    pub(super) fn new(resource: Resource, device: &str) -> Self {
        let board = Board::own();
        let row = board.take_account().inspect(|&row| board.label(row, resource as usize, device));
        Self { account: row.map(|row| (board, row)), ..Self::default() }
    }

    pub(super) fn show_totals(&self, used: u64, peak: u64, limit: Option<u64>, unlisted: u64) {
        if let Some((board, row)) = self.account {
            board.set(row, &[used, peak, limit.map_or(0, |it| it.saturating_add(1)), unlisted]);
        }
    }

    /// A row for a new holder, if there is room.
    pub(super) fn list(&mut self, holder: &str) -> Option<Row> {
        let (board, account) = self.account?;
        let fresh = || (self.taken < MAX_LISTED).then(|| board.take_holder())?;
        let row = self.spare.pop().or_else(fresh)?;
        board.label(row, account.0, holder);
        self.taken += 1;
        Some(row)
    }

    /// A holder of nothing loses its row.
    pub(super) fn show_held(&mut self, row: Row, held: u64) {
        self.account.inspect(|(board, _)| board.set(row, &[held]));
        if held == 0 {
            self.spare.push(row);
            self.taken -= 1;
        }
    }
}

impl Usage {
    /// The ledger that a board shows. It has rows only for what has been claimed or limited.
    #[doc(hidden)]
    pub fn on(board: &Board) -> Self {
        let mut accounts = BTreeMap::<usize, (UsageRow, BTreeMap<String, u64>)>::new();
        for (row, (key, name, figures)) in board.rows().filter_map(|it| Some((it, board.get(it)?)))
        {
            let [used, peak, device_limit, unlisted] = figures;
            if row.0 >= MAX_ACCOUNTS {
                // Names that were cut may have become the same.
                if let Some((_, holders)) = accounts.get_mut(&key) {
                    let held = holders.entry(name).or_default();
                    *held = held.saturating_add(used);
                }
            } else if let Some(&resource) = Resource::ALL.get(key) {
                let limit = board.limit(resource).or(device_limit.checked_sub(1));
                let account = UsageRow::new(resource, name, used, peak, limit);
                accounts.insert(row.0, (account, [(UNLISTED.to_owned(), unlisted)].into()));
            }
        }
        let with_holders = |(row, holders): (UsageRow, BTreeMap<_, _>)| UsageRow {
            holders: largest_first(holders.into_iter().filter(|&(_, held)| held > 0)),
            ..row
        };
        let mut rows: Vec<_> = accounts.into_values().map(with_holders).collect();
        for &resource in Resource::ALL {
            let limit = board.limit(resource);
            if limit.is_some() && rows.iter().all(|row| row.resource != resource) {
                rows.push(UsageRow::unclaimed(resource, limit));
            }
        }
        rows.sort_by(|one, other| {
            (one.resource, &one.device).cmp(&(other.resource, &other.device))
        });
        Self { rows }
    }
}

#[cfg(test)]
mod tests {
    use super::super::claim;
    use super::*;

    fn shown(device: &str) -> UsageRow {
        Usage::on(Board::own()).rows.into_iter().find(|row| row.device == device).unwrap()
    }

    #[test]
    fn holders_beyond_the_rows_are_summed_and_rows_are_used_again() {
        let take =
            |name: usize| claim(Resource::PeerBytes, "crowded", &name.to_string(), 2).unwrap();
        let mut claims: Vec<_> = (0..MAX_LISTED + 5).map(take).collect();
        let row = shown("crowded");
        assert_eq!((row.holders.len(), &row.holders[0]), (MAX_LISTED + 1, &(UNLISTED.into(), 10)));
        assert_eq!(row.holders.iter().map(|(_, held)| held).sum::<u64>(), row.used);
        claims.clear();
        let _last = take(9999);
        let after = shown("crowded");
        assert_eq!(
            (after.used, after.peak, after.holders),
            (2, row.used, vec![("9999".into(), 2)])
        );
    }

    #[test]
    fn names_that_differ_only_beyond_a_row_are_one_holder() {
        let take = |end| claim(Resource::PeerBytes, "long", &("é".repeat(300) + end), 1).unwrap();
        let _claims = ["a", "b"].map(take);
        assert_eq!(shown("long").holders, [("é".repeat(100), 2)]);
    }
}
