//! What to replicate, and how that maps onto a server's schema.

use serde_json::{Map, Value, json};
use smol_str::SmolStr;

use crate::replica::{NewStore, new_store};
use crate::{ColumnType, Condition, Datum, Error, Index, Record, Row, Schema, TypedRow};

/// The tables of one database to replicate.
#[derive(Clone, Debug)]
pub struct Monitor {
    pub(crate) database: SmolStr,
    pub(crate) tables: Vec<TableRequest>,
}

/// Addresses one table of a [`Monitor`], in that monitor's replicas and in their changes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct TableHandle(pub(crate) usize);

impl TableHandle {
    /// How many tables were added to the monitor before this one. Use it to index a list of your own.
    pub fn index(self) -> usize {
        self.0
    }
}

/// The columns and rows of one table to replicate, and the indexes to keep on them.
#[derive(Clone, Debug)]
#[must_use]
pub struct TableRequest {
    pub(crate) name: SmolStr,
    optional: bool,
    columns: Vec<SmolStr>,
    optional_columns: Vec<SmolStr>,
    conditions: Vec<Condition>,
    /// Each index, with the position of its column.
    pub(crate) indexes: Vec<(Index, usize)>,
    pub(crate) new_store: NewStore,
    fits: fn(&[Datum], usize, &ColumnType) -> bool,
}

/// A monitor as bound to one schema.
#[derive(Debug)]
pub(crate) struct Layout {
    pub tables: Vec<TableLayout>,
}

#[derive(Debug)]
pub(crate) struct TableLayout {
    pub name: SmolStr,
    /// The columns that the server has.
    pub columns: Vec<ColumnLayout>,
    /// One for each requested column.
    pub defaults: Vec<Datum>,
}

#[derive(Debug)]
pub(crate) struct ColumnLayout {
    pub name: SmolStr,
    pub place: usize,
    pub kind: ColumnType,
}

impl Monitor {
    /// A monitor of this database, with no tables yet.
    pub fn new(database: impl Into<SmolStr>) -> Self {
        Self {
            database: database.into(),
            tables: Vec::new(),
        }
    }

    /// Adds a table, and returns its handle.
    pub fn add(&mut self, table: TableRequest) -> TableHandle {
        self.tables.push(table);
        TableHandle(self.tables.len() - 1)
    }

    /// Adds a table that will be found by its row type, or by [`Replica::handle`](crate::Replica::handle).
    #[must_use]
    pub fn table(mut self, table: TableRequest) -> Self {
        self.add(table);
        self
    }

    /// Returns the layout of updates, and the `<monitor-cond-requests>` that ask for them.
    pub(crate) fn bind(&self, schema: &Schema) -> Result<(Layout, Value), Error> {
        let mut tables: Vec<TableLayout> = Vec::new();
        let mut requests = Map::new();
        for request in &self.tables {
            if tables.iter().any(|table| table.name == request.name) {
                return Err(request.mismatch(schema, "is listed twice in the monitor"));
            }
            let table = request.bind(schema)?;
            if schema.table(&table.name).is_some() {
                let columns: Vec<_> = table.columns.iter().map(|column| &column.name).collect();
                let mut wanted = json!({ "columns": columns });
                if !request.conditions.is_empty() {
                    wanted["where"] = json!(request.conditions);
                }
                requests.insert(table.name.to_string(), json!([wanted]));
            }
            tables.push(table);
        }
        Ok((Layout { tables }, requests.into()))
    }
}

impl TableRequest {
    /// Replicates these columns of a table as [`Record`]s.
    pub fn records(
        table: impl Into<SmolStr>,
        columns: impl IntoIterator<Item = impl AsRef<str>>,
    ) -> Self {
        Self::new::<Record>(table.into(), columns)
    }

    /// Replicates a table as structs declared with [`table!`](crate::table).
    pub fn of<R: TypedRow>() -> Self {
        Self::new::<R>(R::TABLE.into(), R::COLUMNS)
    }

    fn new<R: Row>(name: SmolStr, columns: impl IntoIterator<Item = impl AsRef<str>>) -> Self {
        Self {
            name,
            optional: false,
            columns: columns.into_iter().map(SmolStr::new).collect(),
            optional_columns: Vec::new(),
            conditions: Vec::new(),
            indexes: Vec::new(),
            new_store: new_store::<R>,
            fits: |defaults, place, kind| {
                let row = R::with_defaults(defaults);
                row.field(place).is_some_and(|field| field.fits(kind))
            },
        }
    }

    /// Lets the server's schema lack this table, which then stays empty.
    pub fn optional(mut self) -> Self {
        self.optional = true;
        self
    }

    /// Lets the server's schema lack this column, which then stays empty.
    /// A column that was not listed yet is added at the end.
    pub fn optional_column(mut self, column: &str) -> Self {
        self.list_column(column);
        self.optional_columns.push(column.into());
        self
    }

    /// Replicates only the rows that meet this condition or, if called again, any one of them.
    pub fn condition(mut self, condition: Condition) -> Self {
        self.conditions.push(condition);
        self
    }

    /// Keeps an index for [`Table::find`](crate::Table::find).
    /// A column that was not listed yet is added at the end.
    pub fn index(mut self, index: Index) -> Self {
        let place = self.list_column(index.column);
        self.indexes.push((index, place));
        self
    }

    fn list_column(&mut self, column: &str) -> usize {
        let listed = self.columns.iter().position(|name| name == column);
        listed.unwrap_or_else(|| {
            self.columns.push(column.into());
            self.columns.len() - 1
        })
    }

    fn bind(&self, schema: &Schema) -> Result<TableLayout, Error> {
        let mut layout = TableLayout {
            name: self.name.clone(),
            columns: Vec::new(),
            defaults: vec![Datum::default(); self.columns.len()],
        };
        let table = match schema.table(&self.name) {
            Some(table) => table,
            None if self.optional => return Ok(layout),
            None => return Err(self.mismatch(schema, "does not exist")),
        };
        for (place, name) in self.columns.iter().enumerate() {
            let kind = match table.column(name) {
                Some(column) => column.kind.clone(),
                None if self.optional_columns.contains(name) => continue,
                None => return Err(self.mismatch(schema, &format!("has no column {name}"))),
            };
            if !(self.fits)(&layout.defaults, place, &kind) {
                let problem = format!("has a column {name} that the row type cannot hold");
                return Err(self.mismatch(schema, &problem));
            }
            layout.defaults[place] = kind.default_datum();
            let name = name.clone();
            layout.columns.push(ColumnLayout { name, place, kind });
        }
        Ok(layout)
    }

    fn mismatch(&self, schema: &Schema, problem: &str) -> Error {
        Error::Schema(format!(
            "in database {} (schema {}), table {} {problem}",
            schema.name, schema.version, self.name
        ))
    }
}
